#!lua
-- Accepts a job. With no allow-oom flag, a full Redis refuses this script and runs all the others.
-- ARGV: the ten below, then each upload's handle and bytes.
-- `route` is the priority, 'live' or 'batch'. Any words after it are ignored.
-- Returns {'accepted', id}, {'conflict', id}, {'too_many', jobs} or {'too_large', bytes in use}.
local id, payload, route, group, deadline_s, ttl_ms, max_jobs, max_bytes, key_hash, fingerprint = unpack(ARGV, 1, 10)
local priority = string.match(route, '^%S+')
local job = job_key(id)
local open = shard .. 'open:' .. priority
local idempotency = key_hash ~= '' and shard .. 'idempotency:' .. key_hash

local known = idempotency and redis.call('GET', idempotency) or id
if redis.call('EXISTS', job_key(known)) == 1 then
  if redis.call('HGET', job_key(known), 'fingerprint') ~= fingerprint then return { 'conflict', known } end
  -- A write, so that a WAIT after this script covers the first one too.
  redis.call('HINCRBY', job_key(known), 'repeats', 1)
  return { 'accepted', known }
end

fail_some_overdue()
local jobs = redis.call('ZCARD', open)
if jobs >= tonumber(max_jobs) then return { 'too_many', jobs } end
local size = #payload
for index = 12, #ARGV, 2 do
  size = size + #ARGV[index]
end
local used = tonumber(redis.call('GET', used_bytes) or 0)
if used + size > tonumber(max_bytes) then return { 'too_large', used } end

redis.call('HSET', job, 'job', payload, 'state', 'queued', 'priority', priority, 'size', size,
  'created', now, 'deadline', now + deadline_s, 'ttl_ms', ttl_ms, 'tries', 0, 'fingerprint', fingerprint)
redis.call('HSET', job, 'entry', redis.call('XADD', ready(priority), '*', 'job', id, 'group', group))
for index = 11, #ARGV, 2 do
  redis.call('HSET', job .. ':uploads', ARGV[index], ARGV[index + 1])
end
if idempotency then
  redis.call('SET', idempotency, id)
  redis.call('HSET', job, 'idempotency', idempotency)
end
redis.call('ZADD', open, now + deadline_s, id)
redis.call('INCRBY', used_bytes, size)
return { 'accepted', id }
