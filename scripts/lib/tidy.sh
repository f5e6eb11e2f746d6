#!/usr/bin/env bash
# tidy.sh STAMPS FILE COMPILER_FLAG...: runs clang-tidy on FILE, unless it has passed before with the same flags and the
# same content of FILE and of every header that it includes. Prints "checked" or "unchanged"; findings go to stderr.
set -euo pipefail

stamps=$1 file=$2
shift 2

inputs=$(cc -M -MT '' "$@" "$file" | tr -d ':\134')
inputs_hash() {
    { echo "$@" && xargs b2sum <<<"$inputs"; } | b2sum | cut -c-32
}

hash=$(inputs_hash "$@")
if [[ -e $stamps/$hash ]]; then
    echo unchanged
    exit
fi
clang-tidy --quiet "$file" -- "$@" 2>&1 | sed '/warnings\? generated/d' >&2
# A file that was edited during the check gets no stamp.
[[ $(inputs_hash "$@") != "$hash" ]] || touch "$stamps/$hash"
echo checked
