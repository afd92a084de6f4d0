-- Ending attempts. Needs lists, claims, push, values and history.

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
    if job.line then call('ZADD', P .. 'wait_queues', '0', job.line .. ':' .. job.queue) end
  elseif delay > 0 then
    job.available_at = at(delay)
    enter(job, 'scheduled', job.available_at)
  else
    if action == 'requeue' then job.available_at = at(0) end
    enter(job, 'ready')
  end
end

-- `ended` has the keys and tokens of all outcomes. By position, `details` has those that do more
-- than delete their job, and `history` their entries. Returns the names of the results that did not fit.
local function finish(ended)
  if #ended.keys == 0 then return {} end
  local tokens = each_slice(ended.keys, 'HMGET', P .. 'tokens')
  local fields = each_slice(ended.keys, 'HMGET', P .. 'jobs')
  local held, seen, completed, follow_ups, values = {}, {}, {}, {}, {}
  local has_details, is_held = next(ended.details), {}
  for i, key in ipairs(ended.keys) do
    if tokens[i] == ended.tokens[i] and not seen[key] then
      held[#held + 1], seen[key], is_held[i] = key, true, true
      local job, outcome = cjson.decode(fields[i]), has_details and ended.details[tostring(i)]
      if outcome and outcome.action ~= 'complete' then
        apply(job, outcome)
      else
        completed[#completed + 1] = job
      end
      if outcome then
        for _, new in ipairs(outcome.follow_ups or {}) do follow_ups[#follow_ups + 1] = new end
        for _, new in ipairs(outcome.values or {}) do values[#values + 1] = new end
      end
    end
  end
  end_claims(held)
  delete(completed)
  push(follow_ups)
  if ended.history then add_history(ended.history, is_held) end
  return write_values(values, ended.limits)
end

-- Take back up to `limit` running jobs whose lease had ended at `instant`. Returns how many.
local function reap(instant, limit)
  local before = string.format('(%.6f', instant)
  local lost = call('ZRANGEBYSCORE', P .. 'running', '-inf', before, 'LIMIT', 0, limit)
  end_claims(lost)
  for _, key in ipairs(lost) do
    local job = load(key)
    job.lost = (job.lost or 0) + 1
    enter(job, 'ready')
  end
  return #lost
end
