#!lua flags=allow-oom
-- Hands a job back, at no cost to its tries.
-- ARGV: id, token, delay in seconds, how many encoders in a row were lost while they had its images.
local id, token, delay_s, lost_encoders = unpack(ARGV)
local job = job_key(id)
local owner, priority = unpack(redis.call('HMGET', job, 'token', 'priority'))
if owner ~= token then return 0 end
if is_excused(id) then redis.call('HSET', job, 'tries', 0) end
redis.call('HSET', job, 'state', 'queued', 'lost_encoders', lost_encoders)
redis.call('HDEL', job, 'token')
redis.call('ZADD', leases(priority), now + delay_s, id)
return 1
