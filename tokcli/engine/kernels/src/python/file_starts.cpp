// Reads the starts of many files in one call, with the GIL released. See storage.input.file_starts.
#ifndef _WIN32
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

#include "python/python_values.hpp"

namespace tokcli {
namespace {

// The version of one file, and where its first bytes are kept.
struct FileStart {
  u64 size, device, inode;
  int64_t modified;
  size_t begin, end;  // of its bytes, in the buffer that all the files share
};

#ifdef _WIN32
std::optional<FileStart> read_start(const char*, size_t, Buffer<u8>&) { return std::nullopt; }
#else
std::optional<FileStart> read_start(const char* path, size_t limit, Buffer<u8>& data) {
  u8* const out = data.room(limit);
  const int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (descriptor < 0) return std::nullopt;
  const ssize_t count = pread(descriptor, out, limit, 0);  // It fails on a pipe, and takes nothing from it.
  struct stat status;
  const bool is_regular = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  close(descriptor);
  if (!is_regular || count <= 0 || static_cast<u64>(count) != std::min<u64>(status.st_size, limit)) return std::nullopt;
#ifdef __APPLE__
  const timespec time = status.st_mtimespec;
#else
  const timespec time = status.st_mtim;
#endif
  int64_t modified;
  if (__builtin_mul_overflow(time.tv_sec, 1'000'000'000, &modified)) return std::nullopt;
  if (__builtin_add_overflow(modified, time.tv_nsec, &modified)) return std::nullopt;
  const size_t begin = data.size();
  data.set_end(out + count);
  return FileStart{u64(status.st_size), u64(status.st_dev), u64(status.st_ino), modified, begin, data.size()};
}
#endif

nb::list file_starts(const nb::list& paths, size_t limit) {
  std::vector<std::string> names;
  for (nb::handle path : paths) {
    const nb::object encoded = nb::steal(PyUnicode_EncodeFSDefault(nb::cast<nb::str>(path).ptr()));
    if (!encoded.is_valid()) throw nb::python_error();
    names.emplace_back(view_of(nb::borrow<nb::bytes>(encoded)));
  }
  Buffer<u8> data;
  std::vector<std::optional<FileStart>> starts;
  {
    nb::gil_scoped_release unlocked;
    for (const std::string& name : names) starts.push_back(read_start(name.c_str(), limit, data));
  }
  nb::list results;
  for (const std::optional<FileStart>& start : starts) {
    if (!start) {
      results.append(nb::none());
      continue;
    }
    const nb::tuple version = nb::make_tuple(start->size, nb::make_tuple(start->device, start->inode), start->modified);
    results.append(nb::make_tuple(version, nb::bytes(data.begin() + start->begin, start->end - start->begin)));
  }
  return results;
}

}  // namespace

void bind_file_starts(nb::module_& m) { m.def("file_starts", &file_starts); }

}  // namespace tokcli
