//go:build cuda

// Defines each driver function as a hidden jump through a slot. A jump leaves the arguments
// alone, so it needs no signature; hidden, it cannot capture the calls of PyTorch or NCCL.

#include <dlfcn.h>

#include "shim.h"

#define QUOTE(name) #name

#if defined(__x86_64__)
#define JUMP(slot) "jmp *" slot "(%rip)\n"
#elif defined(__aarch64__)
#define JUMP(slot) "adrp x16, " slot "\nldr x16, [x16, #:lo12:" slot "]\nbr x16\n"
#else
#error "ringd's GPU support needs amd64 or arm64"
#endif

static CUresult not_loaded(void) { return CUDA_ERROR_NOT_INITIALIZED; }
static CUresult not_in_driver(void) { return CUDA_ERROR_NOT_SUPPORTED; }

#define DEFINE(symbol, slot)                             \
	HIDDEN __attribute__((used)) void *slot = not_loaded; \
	__asm__(".pushsection .text\n"                        \
	        ".balign 16\n"                                \
	        ".globl " symbol "\n"                         \
	        ".hidden " symbol "\n"                        \
	        ".type " symbol ", %function\n"               \
	        symbol ":\n" JUMP(#slot)                      \
	        ".size " symbol ", . - " symbol "\n"          \
	        ".popsection\n");

#define ENTRY(name) DEFINE(QUOTE(name), ringd_slot_##name)
#include "entries.h"
#undef ENTRY

static const struct {
	const char *symbol;
	void **slot;
} entries[] = {
#define ENTRY(name) {QUOTE(name), &ringd_slot_##name},
#include "entries.h"
#undef ENTRY
};

// cu's own C helpers. One hidden reference is enough to keep a symbol out of a shared library's exports.
#define HIDE(name)                                \
	HIDDEN __attribute__((weak)) void name(void); \
	__attribute__((used)) static void *const hide_##name = name;
HIDE(CallHostFunc)
HIDE(cuAllocAndCopy)
HIDE(cuDeviceGetAttributes)
HIDE(cuLaunchAndSync)
HIDE(process)
HIDE(processFn)

// cu calls this from its init, and exits the process if it fails. Package gpu calls the real one.
HIDDEN CUresult cuInit(unsigned int flags) {
	(void)flags;
	return CUDA_SUCCESS;
}

void ringd_load_slots(uintptr_t driver) {
	for (size_t i = 0; i < sizeof entries / sizeof entries[0]; i++) {
		void *function = dlsym((void *)driver, entries[i].symbol);
		*entries[i].slot = function ? function : (void *)not_in_driver;
	}
}
