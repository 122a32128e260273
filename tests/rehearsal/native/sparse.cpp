// In a dry run, a long write of zeros leaves a hole in the file instead. The file reads the same, byte for byte,
// and a checkpoint of 24 GB takes up a few megabytes of disk.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "mock.h"

namespace {

bool all_zeros(const void* data, size_t bytes) {
  auto first = static_cast<const char*>(data);
  return *first == 0 && memcmp(first, first + 1, bytes - 1) == 0;
}

bool leave_hole(int file, size_t bytes) {
  struct stat status;
  if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode)) return false;
  const off_t start = lseek(file, 0, SEEK_CUR);
  const off_t end = start + bytes;
  const int punch = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
  if (start < status.st_size && fallocate(file, punch, start, bytes) != 0) return false;
  if (end > status.st_size && ftruncate(file, end) != 0) return false;
  return lseek(file, end, SEEK_SET) == end;
}

}  // namespace

EXPORT ssize_t write(int file, const void* data, size_t bytes) {
  static auto real_write = reinterpret_cast<decltype(&write)>(dlsym(RTLD_NEXT, "write"));
  if (bytes > DRY_LIMIT && is_dry() && all_zeros(data, bytes) && leave_hole(file, bytes)) return bytes;
  return real_write(file, data, bytes);
}
