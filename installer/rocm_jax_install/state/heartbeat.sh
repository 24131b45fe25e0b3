#!/bin/sh
# Usage: heartbeat.sh PID FILE SECONDS
# Touches FILE every SECONDS while process PID lives, and then deletes it. It returns at once, so that a
# program that waits for all its children does not wait for this one.
(
    timed_out=124
    while timeout --foreground "$3" tail --pid="$1" --sleep-interval=0.2 --follow /dev/null
        [ $? = $timed_out ]
    do
        touch --no-create -- "$2"
    done
    kill -0 "$1" || rm -f -- "$2"
) &
