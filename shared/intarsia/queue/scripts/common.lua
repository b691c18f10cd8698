-- Shared by every script. KEYS[1] is the shard's prefix, which holds the hash tag of all its keys.
local shard = KEYS[1]
local used_bytes = shard .. 'bytes'
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6

local function job_key(id)
  return shard .. 'job:' .. id
end

local function priority_of(id)
  return redis.call('HGET', job_key(id), 'priority')
end

-- Jobs that were never claimed.
local function ready(priority)
  return shard .. 'ready:' .. priority
end

-- Job id -> when another worker may take it.
local function leases(priority)
  return shard .. 'leases:' .. priority
end

local function append_event(id, number, event)
  local log = job_key(id) .. ':events'
  redis.call('XADD', log, number .. '-0', 'event', event)
  redis.call('PUBLISH', log, number .. ':' .. event)
end

local function log_length(id)
  return redis.call('XLEN', job_key(id) .. ':events')
end

-- A process died while it had the job. `tries` holds the job's strikes, and `crashes` is never cleared.
local function strike(id, process)
  redis.call('HINCRBY', job_key(id), 'tries', 1)
  redis.call('HINCRBY', job_key(id), 'crashes', 1)
  redis.call('HSET', job_key(id), 'lost', process)
end

-- The serialised events after number `after`.
local function read_events(id, after, limit)
  local events = {}
  local entries = redis.call('XRANGE', job_key(id) .. ':events', '(' .. after .. '-0', '+', 'COUNT', limit)
  for index, entry in ipairs(entries) do
    events[index] = entry[2][2]
  end
  return events
end

-- Ends a job whose final event is written. Dropping the token fences its owner.
local function finish(id, keep_uploads)
  local job = job_key(id)
  local priority, size, ttl, entry, idempotency =
    unpack(redis.call('HMGET', job, 'priority', 'size', 'ttl_ms', 'entry', 'idempotency'))
  redis.call('HSET', job, 'state', 'finished')
  redis.call('HDEL', job, 'token', 'entry')
  if priority then
    redis.call('ZREM', leases(priority), id)
    redis.call('ZREM', shard .. 'open:' .. priority, id)
    if entry then redis.call('XDEL', ready(priority), entry) end
  end
  if size and redis.call('DECRBY', used_bytes, size) <= 0 then redis.call('DEL', used_bytes) end
  if not keep_uploads then redis.call('UNLINK', job .. ':uploads') end
  for _, key in ipairs({ job, job .. ':events', job .. ':uploads', idempotency or nil }) do
    redis.call('PEXPIRE', key, tonumber(ttl) or 3600000)
  end
end

-- A length-delimited protobuf field of under 16 KiB.
local function field(number, bytes)
  local length = #bytes < 128 and string.char(#bytes) or string.char(#bytes % 128 + 128, math.floor(#bytes / 128))
  return string.char(number * 8 + 2) .. length .. bytes
end

local function fail(id, code, message, keep_uploads)
  -- Event{format_version: 1, final: {error: {code, message}}}
  local event = '\8\1' .. field(4, field(1, field(1, code) .. field(2, message)))
  append_event(id, log_length(id) + 1, event)
  finish(id, keep_uploads)
end

-- Notes a job or an entry that no worker can run, for an operator to inspect.
local function note_given_up(id, cause)
  redis.call('XADD', shard .. 'given-up', 'MAXLEN', 1000, '*', 'job', id, 'cause', cause)
  redis.call('EXPIRE', shard .. 'given-up', 7 * 86400)
end

local function fail_overdue(id)
  fail(id, 'deadline_exceeded', 'the job was not finished by its deadline')
end

-- A few at a time, so that no script runs long.
local function fail_some_overdue()
  for _, priority in ipairs({ 'live', 'batch' }) do
    local open = shard .. 'open:' .. priority
    for _, id in ipairs(redis.call('ZRANGEBYSCORE', open, '-inf', now, 'LIMIT', 0, 16)) do
      redis.call('ZREM', open, id)
      if redis.call('EXISTS', job_key(id)) == 1 then fail_overdue(id) end
    end
  end
end
