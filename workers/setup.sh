
# Unlike `set -e`, this lets commands fail inside functions and sourced files, as conda's do.
end_if_setup_failed() {
    [[ ${FUNCNAME[1]:-main} == main ]] || return 0
    echo "workers.setup failed with exit code $1: $blockpredict_setup"
    echo "Correct that line, or end it with '|| true' if it may fail."
    exit "$1"
}
trap 'end_if_setup_failed $?' ERR
{{lines}}
trap - ERR
