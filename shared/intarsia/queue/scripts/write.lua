#!lua flags=allow-oom
-- Renews leases and appends events, for several jobs at once. Sending it twice does no harm.
-- ARGV: the lease in seconds, then for each job: id, token, the first event's number,
-- whether the last event is final, the number of events, and the events.
-- Returns each log's length, or -1 where the token is no longer the owner's.
local lapse = now + ARGV[1]
local lengths = {}
local at = 2
while at <= #ARGV do
  local id, token, first, ends, count = ARGV[at], ARGV[at + 1], tonumber(ARGV[at + 2]), ARGV[at + 3], tonumber(ARGV[at + 4])
  local length = -1
  if redis.call('HGET', job_key(id), 'token') == token then
    length = log_length(id)
    -- A log that lost its tail in a failover takes nothing; the owner sends again from its length.
    if first <= length + 1 then
      for number = length + 1, first + count - 1 do
        append_event(id, number, ARGV[at + 5 + number - first])
        length = number
      end
    end
    if ends == '1' and length == first + count - 1 then
      finish(id)
    else
      redis.call('ZADD', leases(priority_of(id)), lapse, id)
    end
  end
  table.insert(lengths, length)
  at = at + 5 + count
end
return lengths
