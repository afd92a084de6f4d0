-- name: set_values
-- uses: values
allow_when_full()
return write_values(request.values, request.limits)

-- name: set_ttl
for _, name in ipairs(request.names) do
  local key = P .. 'value:' .. name
  if request.ttl then call('PEXPIRE', key, request.ttl) else call('PERSIST', key) end
end

-- name: add_members
-- uses: values
allow_when_full()
local dropped, sizes, found = write_values(request.values, request.limits), {}, {}
for i, pair in ipairs(request.pairs) do
  local set = P .. 'value:' .. pair[1]
  call('SADD', set, pair[2])
  if request.ttl then call('PEXPIRE', set, request.ttl) else call('PERSIST', set) end
  sizes[i] = call('SCARD', set)
end
for i, name in ipairs(request.names) do found[i] = call('GET', P .. 'value:' .. name) end
return {dropped, sizes, found}

-- name: publish
allow_when_full()
local stream = P .. 'board:' .. request.topic
local oldest = string.format('%d', now * 1000 - request.ttl)
call('XADD', stream, 'MINID', '~', oldest, '*', 'notice', ARGV[2])
call('PEXPIRE', stream, request.ttl)
notify[request.topic] = true
return reply(1)

-- name: read_published
-- Returns the next cursor and the messages.
local stream, cursor, messages = P .. 'board:' .. request.topic, request.cursor, {}
if cursor then
  for i, entry in ipairs(call('XRANGE', stream, '(' .. cursor, '+', 'COUNT', request.limit)) do
    cursor, messages[i] = entry[1], entry[2][2]
  end
end
-- An entry's id begins with its time. A cursor from a server whose clock was ahead of this one's
-- would hide new messages.
if not cursor or (#messages == 0 and tonumber(string.match(cursor, '%d+')) > now * 1000) then
  local last = call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
  cursor = last and last[1] or '0-0'
end
return {cursor, messages}
