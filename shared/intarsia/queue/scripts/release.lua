#!lua flags=allow-oom
-- Hands a job back, at no cost to its tries. ARGV: id, token, delay in seconds.
local id, token, delay_s = ARGV[1], ARGV[2], ARGV[3]
local job = job_key(id)
if redis.call('HGET', job, 'token') ~= token then return 0 end
if log_length(id) > tonumber(redis.call('HGET', job, 'mark')) then redis.call('HSET', job, 'tries', 0) end
redis.call('HSET', job, 'state', 'queued')
redis.call('HDEL', job, 'token')
redis.call('ZADD', leases, now + delay_s, id)
return 1
