# shellcheck shell=sh
# shellcheck disable=SC1090,SC2154 # the script is an argument, and variables are reached by name
#
# Arguments: fish or csh, an env.sh, and 1 to deactivate. Sources it, and prints its effect for that shell.

shell=$1 script=$2 leaving=$3 names=${_RJI_NAMES-}
newline='
'

# Both shells read a backslash outside quotes alike. Inside them, each has rules of its own.
quote() {
    rest=$1 quoted=
    while plain=${rest%%[\\\'!"$newline"]*} && [ "$plain" != "$rest" ]; do
        rest=${rest#"$plain"}
        special=${rest%"${rest#?}"}
        rest=${rest#?}
        case $shell$special in
        "fish$newline") quoted=$quoted$plain$newline ;;
        "csh$newline") quoted=$quoted$plain\\$newline ;;
        *) quoted="$quoted$plain'\\$special'" ;;
        esac
    done
    quoted="'$quoted$rest'"
}

if [ ! -r "$script" ]; then
    printf 'Cannot read %s\n' "$script" >&2
    exit 1
elif [ "$leaving" = 1 ]; then
    . "$script" 2>/dev/null
    names=$names,$_RJI_NAMES
    deactivate
else
    . "$script"
    names=$names,$_RJI_NAMES
fi

IFS=,
set -f
for base in $names; do
    case $base in "" | *[!A-Za-z0-9_]*) continue ;; esac
    for name in _RJI_NAMES "_RJI_OLD_$base" "_RJI_NEW_$base" "_RJI_ADD_$base" "_RJI_WORD_$base" "$base"; do
        case ${printed-} in *" $name "*) continue ;; esac
        printed="${printed-} $name "
        eval "is_set=\${$name+yes} value=\${$name-}"
        quote "$value"
        case $shell$is_set in
        fishyes) printf '_rji_set %s %s\n' "$name" "$quoted" ;;
        fish) printf '_rji_unset %s\n' "$name" ;;
        cshyes) printf 'setenv %s %s\n' "$name" "$quoted" ;;
        csh) printf 'unsetenv %s\n' "$name" ;;
        esac
    done
done
