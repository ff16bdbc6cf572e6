# short.sh RECORD NAME SECONDS: a job that is over before Python could start, unless SECONDS is more than 0.
who="$2#$HIRSEL_ATTEMPT-$$"
slices=${HIRSEL_GPU_UUIDS:+"\"$HIRSEL_GPU_UUIDS\": $HIRSEL_GPU_MEMORY"}
printf '{"who": "%s", "did": "began", "job": "%s", "attempt": "%s", "slices": {%s}}\n' \
    "$who" "$2" "$HIRSEL_JOB_ID#$HIRSEL_ATTEMPT/${HIRSEL_CHECKPOINT_ACCESS%%:*}" "$slices" >>"$1"
[ "$3" = 0 ] || sleep "$3"
printf '{"who": "%s", "did": "finished"}\n' "$who" >>"$1"
