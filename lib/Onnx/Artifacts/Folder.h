// The files in a folder of artifacts, and the names that they agree on.

#ifndef HEADWATER_LIB_ONNX_ARTIFACTS_FOLDER_H
#define HEADWATER_LIB_ONNX_ARTIFACTS_FOLDER_H

#include "headwater/Onnx/Artifacts.h"
#include "headwater/Runtime/IO/File.h"

#include <onnx/onnx_pb.h>

namespace headwater::ort {

inline constexpr const char *kDomain = "com.microsoft";
/// Adds a gradient to a buffer in place, or overwrites the buffer.
inline constexpr const char *kAccumulator = "InPlaceAccumulatorV2";
/// The input that chooses between those.
inline constexpr const char *kResetInput = "lazy_reset_grad";
/// After a weight's name: its buffer, and the flag that its accumulator gives.
inline constexpr const char *kBufferSuffix = "_grad.accumulation.buffer";
inline constexpr const char *kFlagSuffix = "_grad.accumulation.out";
/// Adam's rates of decay.
inline constexpr double kBeta1 = 0.9, kBeta2 = 0.999;

/// Paths. The last two are empty if there is no such file.
struct Folder {
  /// The usual names in `path`.
  static Folder name(const std::string &path);
  /// The files that are there, perhaps with a prefix or under older names.
  static absl::StatusOr<Folder> find(const std::string &path);

  std::string training, checkpoint, evaluation, optimizer;
};

absl::Status makeFolder(const std::string &path);

/// Makes the folder `path`, and copies the models of `source` into it.
absl::Status copyModels(OutputFiles &files, const Folder &source,
                        const std::string &path);

onnx::ModelProto buildOptimizerModel(const OptimizerSettings &settings);

} // namespace headwater::ort

#endif // HEADWATER_LIB_ONNX_ARTIFACTS_FOLDER_H
