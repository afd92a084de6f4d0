-- Storing new jobs, and waking blocked ones. Needs lists.

local deferred = {}

-- Like `call`, but writes to one key share a command, which `write_deferred` runs.
local function defer(command, key, a, b)
  local pending = deferred[key]
  if not pending then
    pending = {command = command}
    deferred[key] = pending
  end
  pending[#pending + 1] = a
  pending[#pending + 1] = b
end

local function write_deferred()
  for key, pending in pairs(deferred) do each_slice(pending, pending.command, key) end
  deferred = {}
end

local function wake(wait_queue, queue, count, delay)
  local members, keys = call('ZRANGE', wait_queue_key(wait_queue, queue), 0, count - 1), {}
  for i, member in ipairs(members) do keys[i] = key_of(member) end
  local woken, ready, saved = {}, {}, {}
  for i, text in ipairs(each_slice(keys, 'HMGET', P .. 'jobs')) do
    -- Decoding would take most of the time. Within a string, these quotes would be escaped.
    local changed, is_blocked = string.gsub(text, '"state":"blocked"', '"state":"ready"', 1)
    if is_blocked > 0 and delay > 0 then
      call('ZADD', P .. 'due:' .. queue, 'LT', at(delay), members[i])
    elseif is_blocked > 0 then
      local n = #woken + 1
      woken[n], ready[2 * n - 1], ready[2 * n] = members[i], '0', members[i]
      saved[2 * n - 1], saved[2 * n] = keys[i], changed
    end
    if is_blocked > 0 then notify[queue] = true end
  end
  each_slice(woken, 'ZREM', P .. 'blocked:' .. queue)
  each_slice(woken, 'ZREM', P .. 'due:' .. queue)
  each_slice(ready, 'ZADD', P .. 'ready:' .. queue)
  each_slice(saved, 'HSET', P .. 'jobs')
end

-- Reserve `count` keys, and return the one before the first. All have 13 digits, to sort as text.
--
-- A flush or a restore sets the counter back. So it is kept above the highest key that the caller
-- has seen, and above a clock that counts 5,000 a second from 2026, for the 50 years that fit.
local function reserve_keys(count)
  local last = call('INCRBY', P .. 'last_key', count) - count
  local by_clock = math.floor((now - 1767225600) * 5000)
  local least = math.max(by_clock < 8e12 and by_clock or 0, (request.seen_key or 0) - 1e12)
  if last < least then
    last = least
    call('SET', P .. 'last_key', string.format('%d', last + count))
  end
  return 1e12 + last
end

-- Returns the last job's key.
local function push(jobs)
  if #jobs == 0 then return 0 end
  local base = reserve_keys(#jobs)
  local wait_queues, queues, created = {}, {}, at(0)
  for i, job in ipairs(jobs) do
    -- A prunable job's message is measured as soon as the job enters its lists.
    local write = #jobs > 1 and not job.prunable and defer or call
    job.key, job.created_at = string.format('%d', base + i), created
    job.available_at = job.delay and at(job.delay) or job.state == 'scheduled' and created or nil
    write('HSET', P .. 'messages', job.key, ARGV[job.message])
    write('ZADD', P .. 'ids', '0', job.id .. '\0' .. job.key)
    set_errors(job.key, job.errors or '')
    job.message, job.errors, job.delay = nil, nil, nil
    enter(job, job.state, job.available_at, write)
    queues[job.queue] = true
    if job.state == 'blocked' then wait_queues[job.line .. ':' .. job.queue] = job end
  end
  write_deferred()
  for queue in pairs(queues) do call('SADD', P .. 'queues', queue) end
  for name, job in pairs(wait_queues) do
    call('ZADD', P .. 'wait_queues', '0', name)
    wake(job.line, job.queue, 1, 0)
  end
  return base + #jobs
end
