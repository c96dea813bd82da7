#include "Checkpoint.h"

#include "Checkpoint_generated.h"

#include "headwater/Runtime/IO/File.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/Endian.h"
#include "llvm/Support/MathExtras.h"
#include "llvm/Support/Path.h"

#include <absl/status/status_macros.h>

using namespace headwater;
using namespace headwater::ort;
namespace stored = headwater::ort::format;

/// What ONNX Runtime 1.19 writes.
static constexpr int32_t kVersion = 2;
static constexpr const char *kDataSuffix = ".data";
/// Where ONNX Runtime itself turns to a data file, which older versions lack.
static constexpr uint64_t kMaxInlineBytes = uint64_t{1800} << 20;

static onnx::TensorProto describe(const stored::Tensor &tensor,
                                  const MappedFile &file) {
  onnx::TensorProto proto;
  proto.set_name(flatbuffers::GetString(tensor.name()));
  proto.set_data_type(tensor.data_type());
  // The verifier lets a vector lie on any boundary of four bytes.
  for (size_t axis = 0; axis < flatbuffers::VectorLength(tensor.dims()); ++axis)
    proto.add_dims(llvm::support::endian::read64le(tensor.dims()->Data() +
                                                   axis * sizeof(int64_t)));

  std::string location = llvm::sys::path::filename(file.getPath()).str();
  if (const auto *bytes = tensor.raw_data())
    referToData(proto, location,
                reinterpret_cast<const char *>(bytes->data()) -
                    file.getText().data(),
                bytes->size());
  else if (tensor.external_data_offset() >= 0)
    referToData(proto, location + kDataSuffix, tensor.external_data_offset(),
                std::nullopt);
  return proto;
}

static void addMoments(const stored::WeightState &state, const MappedFile &file,
                       Checkpoint<onnx::TensorProto> &checkpoint) {
  if (!state.moments())
    return;
  for (const stored::Tensor *moment : *state.moments()) {
    onnx::TensorProto proto = describe(*moment, file);
    auto &list =
        proto.name() == "momentum0" ? checkpoint.means : checkpoint.variances;
    proto.set_name(flatbuffers::GetString(state.weight_name()));
    list.push_back(std::move(proto));
  }
}

absl::StatusOr<Checkpoint<onnx::TensorProto>>
ort::readCheckpoint(const std::string &path) {
  ABSL_ASSIGN_OR_RETURN(MappedFile file, MappedFile::open(path));
  auto refuse = [&](const std::string &reason) {
    return absl::InvalidArgumentError(path + ": " + reason);
  };
  const auto *bytes = reinterpret_cast<const uint8_t *>(file.getText().data());
  size_t size = file.getText().size();
  flatbuffers::Verifier verifier(
      bytes, std::min<size_t>(size, FLATBUFFERS_MAX_BUFFER_SIZE - 1));
  if (!stored::VerifyCheckpointBuffer(verifier) ||
      !stored::GetCheckpoint(bytes)->module_state())
    return refuse("the file is damaged, or is not a checkpoint of ONNX Runtime "
                  "1.16 or later");
  const stored::Checkpoint &root = *stored::GetCheckpoint(bytes);
  if (root.version() > kVersion)
    return refuse("the checkpoint has the unknown version " +
                  std::to_string(root.version()));
  if (root.module_state()->is_nominal_state())
    return refuse("the checkpoint is a nominal one, and holds no weights");

  auto read = [&](const auto *tensors) {
    std::vector<onnx::TensorProto> protos;
    if (tensors)
      for (const stored::Tensor *tensor : *tensors)
        protos.push_back(describe(*tensor, file));
    return protos;
  };
  Checkpoint<onnx::TensorProto> checkpoint{
      read(root.module_state()->requires_grad_params()),
      read(root.module_state()->frozen_params())};
  // The API makes one group.
  if (root.optimizer_groups() && !root.optimizer_groups()->empty()) {
    const stored::OptimizerGroup &group = *root.optimizer_groups()->Get(0);
    checkpoint.steps = group.steps();
    if (checkpoint.steps < 0)
      return refuse("the checkpoint has a negative count of steps");
    if (group.states())
      for (const stored::WeightState *state : *group.states())
        addMoments(*state, file, checkpoint);
  }
  return checkpoint;
}

namespace {
class CheckpointWriter {
public:
  /// With `data`, the elements go there.
  CheckpointWriter(size_t capacity, OutputFile *data)
      : builder(capacity), data(data) {}

  absl::StatusOr<std::span<const std::byte>>
  finish(const Checkpoint<Initializer> &checkpoint);

private:
  using Tensors = std::vector<flatbuffers::Offset<stored::Tensor>>;
  absl::StatusOr<Tensors> add(std::span<const Initializer> weights);

  flatbuffers::FlatBufferBuilder builder;
  OutputFile *data;
  int64_t dataSize = 0;
};
} // namespace

absl::StatusOr<CheckpointWriter::Tensors>
CheckpointWriter::add(std::span<const Initializer> weights) {
  constexpr size_t alignment = 16;
  Tensors tensors;
  for (const Initializer &weight : weights) {
    flatbuffers::Offset<flatbuffers::Vector<uint8_t>> bytes;
    int64_t offset = data ? dataSize : -1;
    if (data) {
      size_t padded = llvm::alignTo(weight.size, alignment);
      ABSL_RETURN_IF_ERROR(data->write(weight.getBytes()));
      ABSL_RETURN_IF_ERROR(data->write(std::string(padded - weight.size, 0)));
      dataSize += static_cast<int64_t>(padded);
    } else {
      builder.ForceVectorAlignment(weight.size, 1, alignment);
      bytes = builder.CreateVector(
          reinterpret_cast<const uint8_t *>(weight.data.get()), weight.size);
    }
    const onnx::TensorProto &header = weight.header;
    auto name = builder.CreateString(header.name());
    auto dims = builder.CreateVector(header.dims().data(), header.dims_size());
    tensors.push_back(stored::CreateTensor(builder, name, dims,
                                           header.data_type(), bytes, offset));
  }
  return tensors;
}

absl::StatusOr<std::span<const std::byte>>
CheckpointWriter::finish(const Checkpoint<Initializer> &checkpoint) {
  ABSL_ASSIGN_OR_RETURN(Tensors trained, add(checkpoint.trained));
  ABSL_ASSIGN_OR_RETURN(Tensors frozen, add(checkpoint.frozen));
  auto state = stored::CreateModuleStateDirect(
      builder, &trained, &frozen, /*is_nominal_state=*/false, data != nullptr);
  stored::FinishCheckpointBuffer(
      builder, stored::CreateCheckpoint(builder, kVersion, state));
  return std::as_bytes(
      std::span(builder.GetBufferPointer(), builder.GetSize()));
}

absl::Status ort::addCheckpoint(OutputFiles &files,
                                const Checkpoint<Initializer> &checkpoint,
                                const std::string &path) {
  constexpr size_t bytesPerTable = 128;
  size_t tables = bytesPerTable, elements = 0;
  for (const Initializer &weight :
       llvm::concat<const Initializer>(checkpoint.trained, checkpoint.frozen)) {
    tables += bytesPerTable + 8 * weight.header.ByteSizeLong();
    elements += weight.size;
  }
  ABSL_ASSIGN_OR_RETURN(OutputFile * file, files.add(path));
  OutputFile *data = nullptr;
  if (tables + elements > kMaxInlineBytes) {
    ABSL_ASSIGN_OR_RETURN(data, files.add(path + kDataSuffix));
  }
  CheckpointWriter writer(tables + (data ? 0 : elements), data);
  ABSL_ASSIGN_OR_RETURN(auto bytes, writer.finish(checkpoint));
  return file->write(bytes);
}
