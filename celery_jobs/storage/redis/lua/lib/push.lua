-- Storing new jobs, and waking blocked ones. Needs lists.

-- Like call, for writes that can share a command with others to the same key. They wait for settle.
local function defer(command, key, a, b)
  local pending = deferred[key]
  if not pending then
    pending = {command = command}
    deferred[key] = pending
  end
  pending[#pending + 1] = a
  pending[#pending + 1] = b
end

local function settle()
  for key, pending in pairs(deferred) do each_slice(pending, pending.command, key) end
  deferred = {}
end

local function wake(line, queue, count, delay)
  for _, member in ipairs(call('ZRANGE', line_key(line, queue), 0, count - 1)) do
    local job = load(key_of(member))
    if job.state == 'blocked' and delay > 0 then
      call('ZADD', P .. 'due:' .. queue, 'LT', at(delay), member)
      news[queue] = true
    elseif job.state == 'blocked' then
      leave(job)
      enter(job, 'ready')
    end
  end
end

local function push(jobs)
  if #jobs == 0 then return end
  -- All keys have 13 digits, so that they sort as text.
  local base = 1e12 + call('INCRBY', P .. 'last_key', #jobs) - #jobs
  local lines, queues, created = {}, {}, at(0)
  for i, job in ipairs(jobs) do
    -- A prunable job's message is measured as soon as the job enters its lists.
    local write = #jobs > 1 and not job.prunable and defer or call
    job.key, job.created_at = string.format('%d', base + i), created
    job.available_at = job.delay and at(job.delay)
    write('HSET', P .. 'messages', job.key, ARGV[job.message])
    write('ZADD', P .. 'ids', '0', job.id .. '\0' .. job.key)
    set_errors(job.key, job.errors or '')
    job.message, job.errors, job.delay = nil, nil, nil
    enter(job, job.state, job.available_at, write)
    queues[job.queue] = true
    if job.state == 'blocked' then lines[line_key(job.line, job.queue)] = job end
  end
  settle()
  for queue in pairs(queues) do call('SADD', P .. 'queues', queue) end
  for _, job in pairs(lines) do wake(job.line, job.queue, 1, 0) end
end
