# Turns calls.txt into C. The build runs it.

BEGIN {
	FS = " *[|] *"
	print "#include \"layer.h\""
}

/^(#|$)/ { next }

{
	forms = split($1, form, " ")
	has["_c"] = has["I"] = 0
	for (f = 2; f <= forms; f++) has[form[f]] = 1
	for (is_wide = 0; is_wide <= has["_c"]; is_wide++) {
		stub("MPI_" form[1], $2, $4, is_wide)
		if (has["I"]) stub("MPI_I" tolower(form[1]), $2 " request", "", is_wide)
	}
}

END { print "_Static_assert(FIRST_STUB + " stubs " <= MOST_STUBS, \"raise MOST_STUBS\");" }

function is_list(name) { return name ~ /(counts|displacements)$/ }

# An int that ringd does not read may pass as a word.
function type_of(name, is_wide) {
	if (name ~ /count$/) return is_wide ? "int64_t" : "int"
	return name ~ /^(root|to|from|(send_)?tag)$/ ? "int" : "word"
}

function stub(name, parameters, extra, is_wide,    count, list, i, declared, passed, symbol) {
	count = split(parameters, list, " ")
	for (i = 1; i <= count; i++) {
		declared = declared ", " type_of(list[i], is_wide) " " list[i]
		passed = passed ", " list[i]
	}
	symbol = name (is_wide ? "_c" : "")

	print "\nstatic inline int pass_" symbol "(struct binding *b" declared ") {"
	print "    int (*next)(" substr(declared, 3) ") = next_of(b, FIRST_STUB + " stubs++ ", \"" symbol "\");"
	print "    if (next) return next(" substr(passed, 3) ");"
	if (is_wide) fall_back(name, list, count); else print "    return NO_MPI;"
	print "}"

	print "EXPORT int " symbol "(" substr(declared, 3) ") {"
	print "    struct binding *b = binding_of(CALLER);"
	print "    if (!is_watched(b)) return pass_" symbol "(b" passed ");"
	print "    struct comm *c = " (passed ~ /, comm(,|$)/ ? "find_comm(comm)" : "NULL") ";"
	print "    struct mpi_event event = c ? " $3 " : any_wait();"
	if (name ~ /_idup$/ || name !~ "^MPI_" form[1] "$") print "    event.is_non_blocking = true;"
	print "    enter(&event, c, \"" name "\", CALLER);"
	print "    int status;"
	if (extra == "duplicate") print "    duplicated = c;"
	print "    " (extra ~ /^carry/ ? "if (!c || !c->may_carry || !" extra ") " : "") "status = pass_" symbol "(b" passed ");"
	if (extra == "duplicate") print "    duplicated = NULL;"
	if (extra ~ /^adopt/) print "    if (status == MPI_SUCCESS) " extra ";"
	print "    return leave(&event, status);"
	print "}"
}

# mpi4py calls a function's 64-bit form if the name can be found. It then finds the stub, also where the MPI has no such form.
function fall_back(name, list, count,    i, p, passed, freed) {
	for (i = 1; i <= count; i++) {
		p = list[i]
		if (is_list(p)) {
			print "    int *narrow_" p " = narrow_list(b, " p ", comm, " (p ~ /^local_/) ");"
			freed = freed " free(narrow_" p ");"
		}
		passed = passed ", " (is_list(p) ? "(word)narrow_" p : p ~ /count$/ ? "narrow(" p ")" : p)
	}
	print "    int status = pass_" name "(b" passed ");" freed
	print "    return status;"
}
