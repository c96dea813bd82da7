#include "headwater/Runtime/Training/Weights.h"

#include "headwater/Runtime/Entries.h"
#include "headwater/Runtime/Training/Checkpoint.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

using namespace headwater;

absl::StatusOr<NamedTensors> headwater::readWeights(const TensorFile &file,
                                                    NameFilter known) {
  NamedTensors weights;
  for (const std::string &name : file.getNames()) {
    if (known(name) || holdsOptimizerState(file, name))
      continue;
    ABSL_ASSIGN_OR_RETURN(weights[name], file.read(name));
  }
  return weights;
}

absl::Status headwater::checkAdapters(const TensorFile &file,
                                      NameFilter isState) {
  for (const std::string &name : file.getNames())
    if (name.ends_with(kLeftSuffix) && !isState(name))
      return absl::FailedPreconditionError(fmt::format(
          "{}: it has the adapter '{}', which the program lacks\nnote: compile "
          "with the same --lora flags, or `headwater merge` it into the model",
          file.getPath(), name));
  return absl::OkStatus();
}

absl::Status headwater::writeTrainedWeights(const std::string &path,
                                            const NamedTensors &weights) {
  return path.ends_with(".safetensors")
             ? writeSafetensors(path, weights, {{kWeightsKey, kTrainedWeights}})
             : writeTensors(path, weights);
}
