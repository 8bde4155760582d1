// A library for LD_PRELOAD that makes one rank's calls fail as a bad drive or a full memory would.
//
//   FAULT_CALLS    "read", "write" (which includes syncs), "allocate" (tensors on the CPU) or "exchange" (all_to_all.cpp)
//   FAULT_PATTERN  the files whose calls count, as a shell pattern
//   FAULT_RANK     the rank whose calls count
//   FAULT_AT       the number of the call at which the fault begins, from 1
//   FAULT_MARK     a file that is created then, and holds the path of that call. If it exists already, nothing happens
//   FAULT_KIND     "stuck", "frozen" or "error" for that call; "held", "slow", "short" or "full" for every later one too,
//                  until the mark is removed; or "count", which only adds a byte to FAULT_MARK.CALLS.RANK for each call.
//                  A slow call takes half a second, and adds a byte to FAULT_MARK.slow
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <malloc.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char* setting(const char* name) { return getenv(name) ? getenv(name) : ""; }
static int is(const char* name, const char* value) { return strcmp(setting(name), value) == 0; }

static int append(const char* path, int flags, const char* text) {
  const int file = open(path, O_WRONLY | O_CREAT | O_APPEND | flags, 0666);
  if (file < 0) return 0;
  syscall(SYS_write, file, text, strlen(text));
  close(file);
  return 1;
}

// Returns the error number with which a call is to fail, or 0. It may also shorten the call, or never return.
int fault(const char* calls, const char* path, size_t* bytes) {
  static atomic_long seen;
  static atomic_int has_begun;
  const char* rank = *setting("RANK") ? setting("RANK") : "0";
  if (is("FAULT_KIND", "count")) {
    char counter[4096];
    snprintf(counter, sizeof counter, "%s.%s.%s", setting("FAULT_MARK"), calls, rank);
    append(counter, 0, ".");
    return 0;
  }
  if (!is("FAULT_CALLS", calls) || !is("FAULT_RANK", rank)) return 0;
  if (++seen == atol(setting("FAULT_AT")) && append(setting("FAULT_MARK"), O_EXCL, path)) {
    has_begun = 1;
    while (is("FAULT_KIND", "stuck")) sleep(1000);
    if (is("FAULT_KIND", "frozen")) raise(SIGSTOP);
    if (is("FAULT_KIND", "error")) return EIO;
  }
  if (!has_begun || access(setting("FAULT_MARK"), F_OK) != 0) return 0;
  while (is("FAULT_KIND", "held") && access(setting("FAULT_MARK"), F_OK) == 0) usleep(1000);
  if (is("FAULT_KIND", "slow")) {
    char counter[4096];
    snprintf(counter, sizeof counter, "%s.slow", setting("FAULT_MARK"));
    append(counter, 0, ".");
    usleep(500000);
  }
  if (is("FAULT_KIND", "short")) *bytes = (*bytes + 1) / 2;
  return is("FAULT_KIND", "full") ? ENOSPC : 0;
}

static int fails(const char* calls, int file, size_t* bytes) {
  char link[64], path[4096] = {0};
  snprintf(link, sizeof link, "/proc/self/fd/%d", file);
  if (readlink(link, path, sizeof path - 1) < 0 || fnmatch(setting("FAULT_PATTERN"), path, 0) != 0) return 0;
  const int error = fault(calls, path, bytes);
  if (error) errno = error;
  return error;
}

ssize_t read(int file, void* to, size_t bytes) {
  return fails("read", file, &bytes) ? -1 : syscall(SYS_read, file, to, bytes);
}

ssize_t pread64(int file, void* to, size_t bytes, off64_t offset) {
  return fails("read", file, &bytes) ? -1 : syscall(SYS_pread64, file, to, bytes, offset);
}

ssize_t write(int file, const void* from, size_t bytes) {
  return fails("write", file, &bytes) ? -1 : syscall(SYS_write, file, from, bytes);
}

ssize_t pwrite64(int file, const void* from, size_t bytes, off64_t offset) {
  return fails("write", file, &bytes) ? -1 : syscall(SYS_pwrite64, file, from, bytes, offset);
}

int fsync(int file) { return fails("write", file, &(size_t){0}) ? -1 : syscall(SYS_fsync, file); }

int fdatasync(int file) { return fails("write", file, &(size_t){0}) ? -1 : syscall(SYS_fdatasync, file); }

// zrl's allocator asks for a tensor's memory with this alignment. Any other allocation that fails aborts the process,
// as a kill does.
void* aligned_alloc(size_t alignment, size_t bytes) {
  return alignment == 64 && fault("allocate", "", &bytes) ? NULL : memalign(alignment, bytes);
}
