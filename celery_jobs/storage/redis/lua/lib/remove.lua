-- Cancelling and deleting jobs. Needs lists.

local function delete_failed(jobs)
  for _, job in ipairs(jobs) do leave(job) end
  delete(jobs)
  return #jobs
end

local function cancel_job(job)
  if call('HEXISTS', P .. 'tokens', job.key) == 1 then
    job.cancelled = true
    save(job)
    notify[request.control_topic] = true
  elseif job.state ~= 'failed' then
    leave(job)
    job.cancelled = true
    enter(job, 'ready')
  end
end

-- Returns the key and the token of each job that it has marked.
local function cancel(keys)
  local marked = {}
  for _, key in ipairs(keys) do
    local job = load(key)
    if job then cancel_job(job) end
    if job and job.state ~= 'failed' then
      marked[#marked + 1] = {key, call('HGET', P .. 'tokens', key) or ''}
    end
  end
  return marked
end
