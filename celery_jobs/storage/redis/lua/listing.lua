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

-- name: claimed
local keys = call('HKEYS', P .. 'tokens')
return {each_slice(keys, 'HMGET', P .. 'jobs'), each_slice(keys, 'HMGET', P .. 'tokens')}

-- name: queue_counts
-- The oldest job is the first of one of the priorities that has not been cancelled.
local function oldest_due(queue, list)
  local oldest, start, steps = nil, '-', 0
  while true do
    local member = call('ZRANGEBYLEX', list, start, '+', 'LIMIT', 0, 1)[1]
    if not member then break end
    local next_priority = string.sub(member, 1, 3) + 1
    steps = steps + 1
    if call('SISMEMBER', P .. 'cancelled:' .. queue, key_of(member)) == 0 then
      if not oldest or key_of(member) < oldest then oldest = key_of(member) end
      start = '[' .. next_priority
    elseif steps < request.steps then
      start = '(' .. member
    else  -- Redis serves nobody else meanwhile, so this priority's newest job has to do.
      local newest = call('ZREVRANGEBYLEX', list, '(' .. next_priority, '-', 'LIMIT', 0, 1)[1]
      start = '[' .. (newest == member and next_priority or newest)
    end
  end
  local job = oldest and load(oldest)
  return job and (job.available_at or job.created_at) or at(0)
end

-- Blocked jobs have deadlines too, but only the first few of a wait queue.
local function first_due(queue, list)
  local due = P .. 'due:' .. queue
  local overdue, since = call('ZCOUNT', due, '-inf', at(0)), nil
  local is_mixed = call('EXISTS', P .. 'blocked:' .. queue) == 1
  local first = call('ZRANGE', due, 0, is_mixed and request.steps or 0, 'WITHSCORES')
  for i = 1, #first, 2 do
    local is_overdue = tonumber(first[i + 1]) <= now
    if since and not is_overdue then break end
    if call('ZSCORE', list, first[i]) then
      since = since or first[i + 1]
    elseif is_overdue then
      overdue = overdue - 1
    end
  end
  return since or at(0), overdue
end

local rows = {}
for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
  for _, state in ipairs({'ready', 'scheduled', 'blocked'}) do
    local list = P .. state .. ':' .. queue
    local jobs = call('ZCARD', list)
    if state == 'ready' then jobs = jobs - call('SCARD', P .. 'cancelled:' .. queue) end
    if jobs > 0 then
      local since, overdue = (state == 'scheduled' and first_due or oldest_due)(queue, list)
      rows[#rows + 1] = {queue, state, jobs, since, overdue or 0}
    end
  end
end
return rows

-- name: failure_groups
local rows = {}
for i, group in ipairs(call('SMEMBERS', P .. 'groups')) do
  local list = P .. 'group:' .. group
  rows[i] = {group, call('ZCARD', list), call('ZREVRANGE', list, 0, 0)[1], call('ZRANGE', list, 0, 0)[1]}
end
return rows
