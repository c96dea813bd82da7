// Mapped input files, and output files that are renamed into place.

#include "headwater/Runtime/IO/File.h"

#include <absl/cleanup/cleanup.h>
#include <absl/status/status_macros.h>
#include <fmt/format.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <random>
#include <utility>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

using namespace headwater;
namespace fs = std::filesystem;

static constexpr const char *kOpenFiles = "/proc/self/fd";

absl::Status headwater::makeFileError(std::string_view path,
                                      std::string_view action) {
  int error = errno;
  return {absl::ErrnoToStatusCode(error),
          fmt::format("{}: cannot {}: {}", path, action, std::strerror(error))};
}

absl::Status headwater::addContext(const absl::Status &status,
                                   std::string_view context) {
  if (status.ok())
    return status;
  return {status.code(), fmt::format("{}: {}", context, status.message())};
}

absl::StatusOr<MappedFile> MappedFile::open(const std::string &path) {
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0)
    return makeFileError(path, "open");
  absl::Cleanup closer = [&] { close(descriptor); };

  struct stat info;
  if (fstat(descriptor, &info) != 0)
    return makeFileError(path, "read");
  if (!S_ISREG(info.st_mode))
    return absl::InvalidArgumentError(
        fmt::format("{}: is {}, not a file", path,
                    S_ISDIR(info.st_mode) ? "a folder" : "a pipe or a device"));

  MappedFile file;
  file.path = path;
  file.size = info.st_size;
  if (file.size == 0)
    return file;
  void *memory = mmap(nullptr, file.size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_NORESERVE, descriptor, 0);
  if (memory == MAP_FAILED)
    return makeFileError(path, "map into memory");
  file.data.reset(static_cast<std::byte *>(memory),
                  [size = file.size](void *start) { munmap(start, size); });
  return file;
}

/// Whether `path` is a device or a pipe, which a rename must not replace.
static bool isStream(const std::string &path) {
  std::error_code ignored;
  return fs::is_other(path, ignored);
}

absl::StatusOr<OutputFile> OutputFile::create(const std::string &path) {
  std::error_code error;
  if (path.empty())
    return absl::InvalidArgumentError("the output's path is empty");
  if (fs::is_directory(path, error))
    return absl::InvalidArgumentError(
        fmt::format("{}: cannot write: it is a folder", path));

  OutputFile file;
  file.path = path;
  if (isStream(path)) {
    file.descriptor = ::open(path.c_str(), O_WRONLY | O_CLOEXEC);
    if (file.descriptor < 0)
      return makeFileError(path, "write");
    return file;
  }

  struct stat old;
  bool replacing = stat(path.c_str(), &old) == 0;
  if (replacing ? access(path.c_str(), W_OK) != 0 : errno != ENOENT)
    return makeFileError(path, "write");
  file.destination = replacing ? fs::canonical(path) : fs::path(path);
  fs::path folder = fs::absolute(file.destination).parent_path();
  file.temporary = folder / fmt::format(".headwater-{}-{:08x}.partial",
                                        getpid(), std::random_device()());

  // A file without a name leaves nothing behind even after SIGKILL, but not
  // every file system has them.
  mode_t mode = replacing ? old.st_mode & 0777 : 0666;
  if (fs::exists(kOpenFiles, error))
    file.descriptor =
        ::open(folder.c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode);
  file.isNameless = file.descriptor >= 0;
  if (!file.isNameless)
    file.descriptor = ::open(file.temporary.c_str(),
                             O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (file.descriptor < 0 && errno == ENOENT)
    return absl::NotFoundError(fmt::format(
        "{}: cannot write: there is no folder {}", path, folder.string()));
  if (file.descriptor < 0)
    return makeFileError(path, "write");
  return file;
}

OutputFile::OutputFile(OutputFile &&other) noexcept
    : path(std::move(other.path)), destination(std::move(other.destination)),
      temporary(std::exchange(other.temporary, {})),
      descriptor(std::exchange(other.descriptor, -1)),
      isNameless(other.isNameless) {}

OutputFile::~OutputFile() {
  if (descriptor >= 0)
    close(descriptor);
  if (!temporary.empty())
    unlink(temporary.c_str());
}

absl::Status OutputFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
    if (written >= 0)
      bytes = bytes.subspan(written);
    else if (errno != EINTR)
      return makeFileError(path, "write");
  }
  return absl::OkStatus();
}

absl::Status OutputFile::flush() {
  if (temporary.empty() || descriptor < 0)
    return absl::OkStatus();
  std::string self = fmt::format("{}/{}", kOpenFiles, descriptor);
  if (fdatasync(descriptor) != 0 ||
      (isNameless && linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary.c_str(),
                            AT_SYMLINK_FOLLOW) != 0) ||
      close(std::exchange(descriptor, -1)) != 0)
    return makeFileError(path, "write");
  return absl::OkStatus();
}

absl::Status OutputFile::commit() {
  ABSL_RETURN_IF_ERROR(flush());
  if (!temporary.empty() && rename(temporary.c_str(), destination.c_str()) != 0)
    return makeFileError(path, "write");
  temporary.clear();
  return absl::OkStatus();
}

absl::StatusOr<OutputFile *> OutputFiles::add(const std::string &path) {
  ABSL_ASSIGN_OR_RETURN(OutputFile file, OutputFile::create(path));
  return &files.emplace_back(std::move(file));
}

absl::Status OutputFiles::add(const std::string &path,
                              std::span<const std::byte> bytes) {
  ABSL_ASSIGN_OR_RETURN(OutputFile * file, add(path));
  return file->write(bytes);
}

absl::Status OutputFiles::commit() {
  for (OutputFile &file : files)
    ABSL_RETURN_IF_ERROR(file.flush());
  for (; !files.empty(); files.pop_back())
    ABSL_RETURN_IF_ERROR(files.back().commit());
  return absl::OkStatus();
}

absl::Status headwater::checkWritable(const std::string &path) {
  // Opening and closing a pipe would end its reader's input.
  return isStream(path) ? absl::OkStatus() : OutputFile::create(path).status();
}

absl::Status headwater::checkSpares(const std::string &output,
                                    std::initializer_list<std::string> inputs) {
  std::error_code ignored;
  for (const std::string &input : inputs)
    if (fs::is_regular_file(input, ignored) &&
        fs::equivalent(output, input, ignored))
      return absl::InvalidArgumentError(fmt::format(
          "{}: writing it would overwrite the input {}", output, input));
  return absl::OkStatus();
}

absl::Status headwater::writeFile(const std::string &path,
                                  std::span<const std::byte> bytes) {
  ABSL_ASSIGN_OR_RETURN(OutputFile file, OutputFile::create(path));
  ABSL_RETURN_IF_ERROR(file.write(bytes));
  return file.commit();
}

absl::Status headwater::writeFile(const std::string &path,
                                  std::string_view text) {
  return writeFile(path, std::as_bytes(std::span(text)));
}
