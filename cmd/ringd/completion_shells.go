package main

import (
	"fmt"
	"strings"
)

// bashScript needs no bash-completion package. Where it offers nothing, bash offers files.
const bashScript = `_ringd() {
	local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD-1]} flags='' words='' i
	COMPREPLY=()
	if [[ $word == = ]]; then word=''; elif [[ $previous == = ]]; then previous=${COMP_WORDS[COMP_CWORD-2]}; fi
	for ((i = 2; i < COMP_CWORD; i++)); do
		[[ ${COMP_WORDS[i]} == -- ]] || continue
		((i + 1 < COMP_CWORD)) || mapfile -t COMPREPLY < <(compgen -c -- "$word")
		return 0
	done
	if ((COMP_CWORD == 1)); then
		words='%s'
	else
		case ${COMP_WORDS[1]} in
%s		esac
	fi
	[[ $word != -* ]] || words=$flags
	mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}
complete -o default -F _ringd ringd
`

func bashCompletion(all []completable) string {
	var names []string
	var cases string
	for _, c := range all {
		var flags []string
		var values string
		for _, flag := range c.flags {
			if flags = append(flags, "--"+flag.long); flag.choices != "" {
				values += fmt.Sprintf("\t\t\t[[ $previous != --%s ]] || words='%s'\n", flag.long, flag.choices)
			}
		}
		names = append(names, c.name)
		cases += fmt.Sprintf("\t\t%s)\n\t\t\tflags='%s' words='%s'\n%s\t\t\t;;\n", c.name, strings.Join(flags, " "), c.words, values)
	}
	return fmt.Sprintf(bashScript, strings.Join(names, " "), cases)
}

// zshScript works both sourced and as a file _ringd in $fpath.
const zshScript = `#compdef ringd
_ringd() {
	if ((CURRENT == 2)); then
		local -a subcommands=(
%s		)
		_describe command subcommands
		return
	fi
	shift words
	((CURRENT--))
	case $words[1] in
%s	esac
}
if [[ $funcstack[1] == _ringd ]]; then _ringd "$@"; else compdef _ringd ringd; fi
`

func zshCompletion(all []completable) string {
	quote := func(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }
	escape := strings.NewReplacer("[", `\[`, "]", `\]`, ":", `\:`).Replace
	var names, cases string
	for _, c := range all {
		var specs []string
		for _, flag := range c.flags {
			var equals, value string
			switch {
			case flag.takesFile:
				equals, value = "=", ":file:_files"
			case flag.choices != "":
				equals, value = "=", ":value:("+flag.choices+")"
			case flag.takesValue:
				equals, value = "=", ":value: "
			}
			if specs = append(specs, quote("--"+flag.long+equals+"["+escape(flag.usage)+"]"+value)); flag.short != "" {
				specs = append(specs, quote("-"+flag.short+"["+escape(flag.usage)+"]"+value))
			}
		}
		if c.runsProgram {
			specs = append(specs, quote("*::command:_normal"))
		} else if c.words != "" {
			specs = append(specs, quote(":argument:("+c.words+")"))
		}
		names += "\t\t\t" + quote(c.name+":"+c.summary) + "\n"
		cases += fmt.Sprintf("\t%s) _arguments -S \\\n\t\t%s ;;\n", c.name, strings.Join(specs, " \\\n\t\t"))
	}
	return fmt.Sprintf(zshScript, names, cases)
}

func fishCompletion(all []completable) string {
	quote := func(text string) string { return "'" + strings.NewReplacer(`\`, `\\`, "'", `\'`).Replace(text) + "'" }
	script := "function __ringd_in\n\tset -l words (commandline -opc)\n\ttest \"$words[2]\" = $argv[1]; and not contains -- -- $words\nend\n"
	for _, c := range all {
		script += fmt.Sprintf("complete -c ringd -f -n __fish_use_subcommand -a %s -d %s\n", c.name, quote(c.summary))
		within := fmt.Sprintf("complete -c ringd -n '__ringd_in %s'", c.name)
		if !c.runsProgram {
			script += fmt.Sprintf("%s -f -a %s\n", within, quote(c.words))
		}
		for _, flag := range c.flags {
			script += fmt.Sprintf("%s -l %s -d %s", within, flag.long, quote(flag.usage))
			if flag.short != "" {
				script += " -s " + flag.short
			}
			if flag.takesFile {
				script += " -r -F"
			} else if flag.takesValue {
				script += " -x -a " + quote(flag.choices)
			}
			script += "\n"
		}
	}
	return script
}
