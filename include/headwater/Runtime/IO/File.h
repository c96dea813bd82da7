// Files that are read in place, and files that appear whole or not at all.
// Every error begins with the path as the user spelled it.

#ifndef HEADWATER_RUNTIME_IO_FILE_H
#define HEADWATER_RUNTIME_IO_FILE_H

#include <absl/status/statusor.h>

#include <cstddef>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace headwater {

/// A file mapped into memory. Copies share the mapping, and writes to it stay
/// private to the process.
class MappedFile {
public:
  static absl::StatusOr<MappedFile> open(const std::string &path);

  const std::string &getPath() const { return path; }
  std::span<const std::byte> getBytes() const { return {data.get(), size}; }
  std::string_view getText() const {
    return {reinterpret_cast<const char *>(data.get()), size};
  }

  /// A pointer to the byte at `offset` that keeps the mapping alive.
  std::shared_ptr<std::byte> share(size_t offset) const {
    return {data, data.get() + offset};
  }

private:
  std::string path;
  std::shared_ptr<std::byte> data;
  size_t size = 0;
};

/// A file that is written under a temporary name, and takes its own name on
/// `commit`. If it is destroyed first, whatever had that name is left alone.
/// A device or a pipe is written directly.
class OutputFile {
public:
  static absl::StatusOr<OutputFile> create(const std::string &path);
  OutputFile(OutputFile &&other) noexcept;
  ~OutputFile();

  absl::Status write(std::span<const std::byte> bytes);
  absl::Status write(std::string_view text) {
    return write(std::as_bytes(std::span(text)));
  }

  /// For writers that have a stream of their own. They must not close it.
  int getDescriptor() const { return descriptor; }

  /// Flushes the file to the disk and gives it its name.
  absl::Status commit();

private:
  friend class OutputFiles;
  OutputFile() = default;

  /// All of `commit` that needs room on the disk.
  absl::Status flush();

  std::string path;
  /// Where `path` leads, if it is a link.
  std::string destination;
  std::string temporary;
  int descriptor = -1;
  /// Whether the file gets even its temporary name only on `commit`.
  bool isNameless = false;
};

/// Files that belong together. None takes its name until all are on the disk.
class OutputFiles {
public:
  /// The file lives as long as this does.
  absl::StatusOr<OutputFile *> add(const std::string &path);
  absl::Status add(const std::string &path, std::span<const std::byte> bytes);

  /// Names the files, the last one first.
  absl::Status commit();

private:
  std::deque<OutputFile> files;
};

/// Says, before a long computation, whether its result could be written.
absl::Status checkWritable(const std::string &path);

/// Fails if `output` is the same file as one of the `inputs`.
absl::Status checkSpares(const std::string &output,
                         std::initializer_list<std::string> inputs);

/// Writes a whole file through an OutputFile.
absl::Status writeFile(const std::string &path,
                       std::span<const std::byte> bytes);
absl::Status writeFile(const std::string &path, std::string_view text);

/// "`path`: cannot `action`: " and what `errno` says.
absl::Status makeFileError(std::string_view path, std::string_view action);

/// The same status, with "`context`: " before its message.
absl::Status addContext(const absl::Status &status, std::string_view context);

} // namespace headwater

#endif // HEADWATER_RUNTIME_IO_FILE_H
