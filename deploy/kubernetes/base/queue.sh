# Runs the queue's Redis, for Compose too, with the configuration on standard input. Its files would keep
# what was deleted or has expired, so they are rewritten every five minutes, and when it stops.
ask() { redis-cli -p 6379 "$@"; }
is_rewriting() { ask info persistence | grep -Eq 'aof_rewrite_(in_progress|scheduled):1'; }

scrub() {
  ask --scan >/dev/null  # Redis keeps an expired key until something looks at it
  while is_rewriting; do sleep 0.1; done
  # Users' data goes by expiry, UNLINK or EXPIREAT. An idle queue's files are left alone.
  removals=$(ask info stats commandstats | grep -E '^(expired_keys|cmdstat_unlink|cmdstat_expireat):')
  [ "$removals" != "$scrubbed" ] || return
  ask bgrewriteaof >/dev/null
  while is_rewriting; do sleep 0.1; done
  ask info persistence | grep -q aof_last_bgrewrite_status:ok && scrubbed=$removals
}

rm -f /data/temp-*  # of a rewrite that was killed
# A power cut can leave zeros at a log's end. Redis stops at those, but drops a change that is merely cut short.
for log in /data/appendonlydir/*.incr.aof; do
  [ -s "$log" ] && [ "$(tail -c 1 "$log" | wc -l)" -eq 0 ] || continue
  truncate -s $(($(wc -c <"$log") - $(tail -n 1 "$log" | wc -c))) "$log"
done
exec 3<&0
redis-server - <&3 &
redis=$!
trap 'stopping=yes' TERM INT
seconds=0
while [ -z "$stopping" ] && kill -0 $redis 2>/dev/null; do
  sleep 1
  seconds=$((seconds + 1))
  [ $((seconds % 300)) -ne 0 ] || scrub
done
[ -z "$stopping" ] || { scrub; kill $redis; }
wait $redis
