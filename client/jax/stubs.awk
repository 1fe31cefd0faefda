# Turns names.txt into C. The build runs it. A name in capitals is a constant.

BEGIN { print "#include \"trampoline.h\"" }

!/^#/ {
	for (i = 1; i <= NF; i++) {
		if ($i ~ /[a-z]/) print "STUB int MPIABI_" $i "(void) { return refuse(\"XLA has called MPI_" $i ", which ringd lacks\"); }"
		else print "STUB const void *const MPIABI_" $i " = 0;"
	}
}
