-- The changes that more than one script makes.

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

local function apply(job, outcome)
  local action, delay = outcome.action, outcome.delay or 0
  if action == 'requeue' or action == 'fail' then
    job.attempts, job.started = outcome.attempts, nil
    set_errors(job.key, outcome.errors or '')
  end
  if outcome.message then
    job.queue, job.priority = outcome.queue, outcome.priority
    call('HSET', P .. 'messages', job.key, ARGV[outcome.message])
    call('SADD', P .. 'queues', job.queue)
  end
  if action == 'fail' then
    job.prunable, job.error = outcome.prunable, outcome.error or ''
    enter(job, 'failed')
  elseif action == 'block' then
    job.line = outcome.wait_queue
    enter(job, 'blocked')
  elseif delay > 0 then
    job.available_at = at(delay)
    enter(job, 'scheduled', job.available_at)
  else
    if action == 'requeue' then job.available_at = at(0) end
    enter(job, 'ready')
  end
end

-- `ended` has the keys and tokens of all outcomes, and by position those that keep their job.
local function finish(ended)
  local tokens = each_slice(ended.keys, 'HMGET', P .. 'tokens')
  local fields = each_slice(ended.keys, 'HMGET', P .. 'jobs')
  local held, seen, completed = {}, {}, {}
  for i, key in ipairs(ended.keys) do
    if tokens[i] == ended.tokens[i] and not seen[key] then
      held[#held + 1], seen[key] = key, true
      local job, outcome = cjson.decode(fields[i]), ended.kept[tostring(i)]
      if outcome then apply(job, outcome) else completed[#completed + 1] = job end
    end
  end
  end_claims(held)
  delete(completed)
end

local function delete_failed(jobs)
  for _, job in ipairs(jobs) do leave(job) end
  delete(jobs)
  return #jobs
end

local function cancel_job(job)
  if call('HEXISTS', P .. 'tokens', job.key) == 1 then
    job.cancelled = true
    save(job)
  elseif job.state ~= 'failed' then
    leave(job)
    job.cancelled = true
    enter(job, 'ready')
  end
end

local function cancel(keys)
  for _, key in ipairs(keys) do
    local job = load(key)
    if job then cancel_job(job) end
  end
end
