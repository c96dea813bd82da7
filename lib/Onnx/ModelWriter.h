// Writes ONNX files of any size, without copying their weights into the heap.

#ifndef HEADWATER_LIB_ONNX_MODELWRITER_H
#define HEADWATER_LIB_ONNX_MODELWRITER_H

#include "headwater/Runtime/IO/File.h"
#include "headwater/Runtime/Tensor.h"

#include <absl/status/status.h>
#include <onnx/onnx_pb.h>

namespace headwater {

/// An initializer whose elements stay where they are, such as in a mapped file.
struct Initializer {
  /// `header` has no elements. They are the `size` bytes at `data`, laid out as
  /// in `raw_data`, and need not be aligned.
  Initializer(onnx::TensorProto header, std::shared_ptr<const std::byte> data,
              size_t size)
      : header(std::move(header)), data(std::move(data)), size(size) {}
  Initializer(const std::string &name, const Tensor &tensor);

  std::span<const std::byte> getBytes() const { return {data.get(), size}; }

  onnx::TensorProto header;
  std::shared_ptr<const std::byte> data;
  size_t size;
};

/// Says that the elements of `tensor` lie in the file `location`.
void referToData(onnx::TensorProto &tensor, const std::string &location,
                 uint64_t offset, std::optional<uint64_t> length);

/// The largest message that protobuf reads.
inline constexpr uint64_t kMaxProtoBytes = INT32_MAX;

/// Writes `model`, with `initializers` after those that its graph holds. A path
/// that ends in .onnxtxt gets text. If a file would pass `maxBytes`, the larger
/// of `initializers` go to the external data file `path`.data. The files appear
/// whole or not at all, and may replace those that `initializers` are mapped
/// from.
absl::Status writeModel(onnx::ModelProto model,
                        std::span<const Initializer> initializers,
                        const std::string &path,
                        uint64_t maxBytes = kMaxProtoBytes);
/// The same, but the files appear only once `files` are committed.
absl::Status addModel(OutputFiles &files, onnx::ModelProto model,
                      std::span<const Initializer> initializers,
                      const std::string &path,
                      uint64_t maxBytes = kMaxProtoBytes);

} // namespace headwater

#endif // HEADWATER_LIB_ONNX_MODELWRITER_H
