-- Choosing the jobs of a claim. Needs lists.

-- The queues that are not paused, with their due jobs made ready.
local function open_queues(wanted, limit)
  local is_paused, queues, due = {}, {}, {}
  for _, queue in ipairs(call('SMEMBERS', P .. 'paused')) do is_paused[queue] = true end
  for _, queue in ipairs(wanted) do
    if not is_paused[queue] then queues[#queues + 1], due[#queues + 1] = queue, P .. 'due:' .. queue end
  end
  if #due == 0 or (#due < 2000 and call('EXISTS', unpack(due)) == 0) then return queues end
  for _, list in ipairs(due) do
    for _, member in ipairs(call('ZRANGEBYSCORE', list, '-inf', at(0), 'LIMIT', '0', math.max(limit, 2000))) do
      local job = load(key_of(member))
      leave(job)
      enter(job, 'ready')
    end
  end
  return queues
end

-- The first `limit` ready jobs, by priority and then with the queues taking turns: their keys, and
-- the position of each one's queue. It reads a share of each queue, and more only where need be.
local function candidates(queues, limit, min_priority)
  local lists, orders, bound = {}, {}, '(' .. (501 - min_priority)
  local share, cutoff = math.ceil(limit / #queues), math.huge
  local function order_of(position, rank)
    return (string.sub(lists[position][rank], 1, 3) * 1e6 + rank) * 1e6 + position
  end
  local read = 0
  repeat
    local has_more = false
    for position, queue in ipairs(queues) do
      if read == 0 or (#lists[position] == read and order_of(position, read) + 1e6 < cutoff) then
        lists[position] = call('ZRANGEBYLEX', P .. 'ready:' .. queue, '-', bound, 'LIMIT', '0', share)
        for rank = read + 1, #lists[position] do orders[#orders + 1] = order_of(position, rank) end
        has_more = has_more or #lists[position] == share
      end
    end
    if #queues > 1 then table.sort(orders) end
    read, share, cutoff = share, math.min(limit, share * 4), orders[limit] or math.huge
  until not has_more or read == limit
  local keys, positions = {}, {}
  for i = 1, math.min(limit, #orders) do
    positions[i] = orders[i] % 1e6
    keys[i] = key_of(lists[positions[i]][(orders[i] - positions[i]) / 1e6 % 1e6])
  end
  return keys, positions
end
