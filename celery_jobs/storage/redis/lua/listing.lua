-- name: count
local total = 0
for _, queue in ipairs(request.queue and {request.queue} or call('SMEMBERS', P .. 'queues')) do
  for _, state in ipairs({'ready', 'scheduled', 'blocked'}) do
    total = total + call('ZCARD', P .. state .. ':' .. queue)
  end
  total = total - call('SCARD', P .. 'cancelled:' .. queue)
end
return total

-- name: page
-- Members of a sorted list from a cursor on, each followed by the size of its message.
local command = request.reverse and 'ZREVRANGEBYLEX' or 'ZRANGEBYLEX'
local last, rows = request.reverse and '-' or '+', {}
for i, member in ipairs(call(command, P .. request.list, request.cursor, last, 'LIMIT', 0, request.limit)) do
  rows[i] = {member, call('HSTRLEN', P .. 'messages', key_of(member))}
end
return rows

-- name: fetch
-- uses: claims
local keys = request.id and keys_with_id(request.id) or request.keys
local found = records(keys)
found[4] = each_slice(keys, 'HMGET', P .. 'tokens')
return found

-- name: find
-- uses: claims
local keys = {}
for _, id in ipairs(request) do
  for _, key in ipairs(keys_with_id(id)) do keys[#keys + 1] = key end
end
return {each_slice(keys, 'HMGET', P .. 'jobs'), each_slice(keys, 'HMGET', P .. 'tokens')}

-- name: running
local keys = call('HKEYS', P .. 'tokens')
return each_slice(keys, 'HMGET', P .. 'jobs')

-- name: queue_counts
local rows = {}
for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
  for _, state in ipairs({'ready', 'scheduled', 'blocked'}) do
    -- The oldest is the first of one of the priorities.
    local list, oldest = P .. state .. ':' .. queue, nil
    local member = call('ZRANGE', list, 0, 0)[1]
    while member do
      if not oldest or key_of(member) < oldest then oldest = key_of(member) end
      local lower = '[' .. (string.sub(member, 1, 3) + 1)
      member = call('ZRANGEBYLEX', list, lower, '+', 'LIMIT', 0, 1)[1]
    end
    local jobs = call('ZCARD', list)
    if state == 'ready' then jobs = jobs - call('SCARD', P .. 'cancelled:' .. queue) end
    if jobs > 0 then
      local job = load(oldest)
      rows[#rows + 1] = {queue, state, jobs, job.available_at or job.created_at}
    end
  end
end
return rows

-- name: failure_groups
local rows = {}
for i, group in ipairs(call('SMEMBERS', P .. 'groups')) do
  local list = P .. 'group:' .. group
  rows[i] = {group, call('ZCARD', list), call('ZREVRANGE', list, 0, 0)[1]}
end
return rows
