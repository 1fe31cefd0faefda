// Loads the library as Python would, but globally, so that any symbol it leaks would be found.

#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
	void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL) : NULL;
	if (!library) {
		puts(dlerror());
		return 1;
	}
	((void (*)(void))dlsym(library, "printDevices"))();
	return 0;
}
