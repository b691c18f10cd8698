#!lua flags=allow-oom
-- Leases at most one job that had an owner before, and one new job or group, so neither kind starves.
-- ARGV: the six below, then the priorities to try, in order.
-- Returns {seconds until a lease may lapse, {id, job, age in seconds, tries, events} ...}.
local token, worker, lease_s, max_tries = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local takes_lapsed, takes_suspect = ARGV[5] == '1', ARGV[6] == '1'
local MAX_GROUP = 32
local reply = { '' }

local function lease(id)
  local job = job_key(id)
  local payload, created, tries = unpack(redis.call('HMGET', job, 'job', 'created', 'tries'))
  local events = read_events(id, 0, 2 ^ 31)
  redis.call('HSET', job, 'state', 'running', 'token', token, 'worker', worker, 'mark', #events)
  redis.call('HDEL', job, 'entry')
  redis.call('ZADD', leases, now + lease_s, id)
  table.insert(reply, { id, payload or '', tostring(now - (tonumber(created) or now)), tonumber(tries) or 0, events })
end

-- An owner that vanished costs the job a try, unless the log grew under it.
local function count_tries(id)
  local job = job_key(id)
  local owned, mark, tries = unpack(redis.call('HMGET', job, 'token', 'mark', 'tries'))
  tries = tonumber(tries) or 0
  if owned then
    tries = log_length(id) > tonumber(mark) and 0 or tries + 1
    redis.call('HSET', job, 'state', 'queued', 'tries', tries)
    redis.call('HDEL', job, 'token')
  end
  return tries
end

-- Returns whether the job taken is on its last try, and so must come alone.
local function take_lapsed()
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', leases, '-inf', now, 'LIMIT', 0, 512)) do
    if redis.call('EXISTS', job_key(id)) == 0 then
      redis.call('ZREM', leases, id)
    else
      local tries = count_tries(id)
      if tries >= max_tries then
        local cause = 'workers died or hung on this job ' .. tries .. ' times in a row with no progress; the last was '
          .. redis.call('HGET', job_key(id), 'worker')
        note_given_up(id, cause)
        fail(id, 'job_crashed', cause, true)
      elseif tries == 0 or takes_suspect then
        lease(id)
        return tries == max_tries - 1
      end
    end
  end
end

local function take_ready(priority)
  local ready = shard .. 'ready:' .. priority
  local group
  for _ = 1, MAX_GROUP do
    local entry = redis.call('XRANGE', ready, '-', '+', 'COUNT', 1)[1]
    if not entry then break end
    local fields = {}
    for index = 1, #entry[2], 2 do
      fields[entry[2][index]] = entry[2][index + 1]
    end
    if group and (group == '' or fields.group ~= group) then break end
    redis.call('XDEL', ready, entry[1])
    if fields.job and redis.pcall('HGET', job_key(fields.job), 'entry') == entry[1] then
      lease(fields.job)
      group = fields.group or ''
    else
      note_given_up(string.sub(fields.job or '', 1, 64), 'queue entry ' .. entry[1] .. ' names no queued job')
    end
  end
  return group ~= nil
end

fail_some_overdue()
if not (takes_lapsed and take_lapsed()) then
  for index = 7, #ARGV do
    if take_ready(ARGV[index]) then break end
  end
end
local next_lapse = redis.call('ZRANGEBYSCORE', leases, '(' .. now, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)[2]
reply[1] = tostring(next_lapse and next_lapse - now or lease_s)
return reply
