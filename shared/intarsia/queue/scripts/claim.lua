#!lua flags=allow-oom
-- Leases at most one job that had an owner before, and one new job or group, so neither kind starves.
-- ARGV: the seven below, then the priorities to try, in order.
-- Returns {seconds until a lease may lapse, job ...}, where a job is
-- {id, message, age in seconds, tries, crashes, whether progress still excuses a crash, lost encoders, events}.
local token, worker, lease_s, max_tries = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local takes_lapsed, takes_suspect, takes_last_try = ARGV[5] == '1', ARGV[6] == '1', ARGV[7] == '1'
local priorities = { unpack(ARGV, 8) }
local MAX_GROUP = 32
local FREE_ENCODER_LOSSES = 2 -- a job that merely shared an encoder with the culprit loses no more
local reply = { '' }

local function count(id, name)
  return tonumber(redis.call('HGET', job_key(id), name)) or 0
end

local function lease(id, priority)
  local job = job_key(id)
  local payload, created = unpack(redis.call('HMGET', job, 'job', 'created'))
  local age, events = now - (tonumber(created) or now), read_events(id, 0, 2 ^ 31)
  local tries, crashes = count(id, 'tries'), count(id, 'crashes')
  local excusable = crashes < EXCUSED_CRASHES and 1 or 0
  redis.call('HSET', job, 'state', 'running', 'token', token, 'worker', worker, 'mark', #events, 'priority', priority)
  redis.call('HDEL', job, 'entry')
  redis.call('ZADD', leases(priority), now + lease_s, id)
  table.insert(reply, { id, payload or '', tostring(age), tries, crashes, excusable, count(id, 'lost_encoders'), events })
end

local function give_up(id, cause)
  note_given_up(id, cause)
  fail(id, 'job_crashed', cause, true)
end

-- An owner that vanished costs the job a try, unless the log grew under it.
local function count_tries(id)
  local job, tries = job_key(id), count(id, 'tries')
  if redis.call('HDEL', job, 'token') == 1 then
    tries = is_excused(id) and 0 or tries + 1
    redis.call('HSET', job, 'state', 'queued', 'tries', tries, 'crashes', count(id, 'crashes') + 1)
  end
  return tries
end

-- Jobs that keep losing encoders take turns, in the whole fleet, so that only the culprit loses more.
-- A turn ends with the job's lease, or with its first token, which follows `started`.
local function take_turn(id)
  local turn = shard .. 'encoder-turn'
  local holder = redis.call('GET', turn)
  if holder and redis.call('HEXISTS', job_key(holder), 'token') == 1 and log_length(holder) <= count(holder, 'mark') + 1 then
    return false
  end
  return redis.call('SET', turn, id, 'EX', 86400)
end

-- Returns the tries of the job taken, if there is one.
local function take_lapsed(priority)
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', leases(priority), '-inf', now, 'LIMIT', 0, 512)) do
    local state = redis.pcall('HGET', job_key(id), 'state')
    if state ~= 'running' and state ~= 'queued' then
      redis.call('ZREM', leases(priority), id)
    else
      local tries, losses = count_tries(id), count(id, 'lost_encoders')
      local is_welcome = tries == 0 or takes_suspect and (takes_last_try or tries < max_tries - 1)
      if tries >= max_tries then
        give_up(id, 'workers died or hung on this job ' .. count(id, 'crashes') .. ' times; the last was '
          .. redis.call('HGET', job_key(id), 'worker'))
      elseif losses >= FREE_ENCODER_LOSSES + max_tries then
        give_up(id, 'encoders died or hung on the images of this job ' .. losses .. ' times')
      elseif is_welcome and (losses < FREE_ENCODER_LOSSES or take_turn(id)) then
        lease(id, priority)
        return tries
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
      lease(fields.job, priority)
      group = fields.group or ''
    else
      note_given_up(string.sub(fields.job or '', 1, 64), 'queue entry ' .. entry[1] .. ' names no queued job')
    end
  end
  return group
end

local function take_first(take)
  for _, priority in ipairs(priorities) do
    local taken = take(priority)
    if taken then return taken end
  end
end

fail_some_overdue()
-- A job on its last try comes alone.
if not takes_lapsed or take_first(take_lapsed) ~= max_tries - 1 then take_first(take_ready) end
local wait = lease_s
for _, priority in ipairs(priorities) do
  local lapse = redis.call('ZRANGEBYSCORE', leases(priority), '(' .. now, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)[2]
  if lapse then wait = math.min(wait, lapse - now) end
end
reply[1] = tostring(wait)
return reply
