-- name: add_history
-- uses: history
allow_when_full()
add_history(request)

-- name: history_of_id
-- Members and their positions, in turns.
local position, found = call('ZSCORE', P .. 'history_ids', request.id), {}
if request.before then
  local last = call('ZRANGEBYSCORE', P .. 'history', request.before, request.before)[1]
  position = last and string.match(last, ' (%S+)')
end
while position and #found < 2 * request.limit do
  local member = call('ZRANGEBYSCORE', P .. 'history', position, position)[1]
  if not member then break end
  table.insert(found, member)
  table.insert(found, position)
  position = string.match(member, ' (%S+)')
end
return found

-- name: trim_history
local oldest = call('ZRANGE', P .. 'history', 0, request.limit - 1, 'WITHSCORES')
local first_kept, through = (tonumber(call('GET', P .. 'history_end')) or 0) - request.blocks, nil
for i = 1, #oldest, 2 do
  local age = now - string.match(oldest[i], '%S+')
  if tonumber(oldest[i + 1]) < first_kept or age >= request.seconds then through = oldest[i + 1] end
end
if not through then return 0 end
call('ZREMRANGEBYSCORE', P .. 'history_ids', '-inf', through)
return call('ZREMRANGEBYSCORE', P .. 'history', '-inf', through)

-- name: rewrite_history
allow_when_full()
local changed = 0
for _, new in ipairs(request) do
  local member = call('ZRANGEBYSCORE', P .. 'history', new.position, new.position)[1]
  if member and string.match(member, '%S+') == new.stored_at then
    call('ZREM', P .. 'history', member)
    changed = changed + call('ZADD', P .. 'history', new.position, string.match(member, '.-\n') .. ARGV[new.data])
  end
end
return changed
