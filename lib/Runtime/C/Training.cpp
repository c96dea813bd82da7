// The C API's steps, gradients and checkpoints.

#include "Handles.h"

#include "../Training/Batching.h"

#include "headwater/Runtime/IO/Convert.h"
#include "headwater/Runtime/IO/File.h"
#include "headwater/Runtime/Training/Checkpoint.h"
#include "headwater/Runtime/Training/Evaluation.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

#include <cmath>

using namespace headwater;
using namespace headwater::capi;

using Sums = headwater_session::Sums;

static absl::StatusOr<double> getNumber(const NamedTensors &outputs,
                                        std::string_view name) {
  auto found = outputs.find(name);
  if (found == outputs.end() || found->second.getNumElements() != 1)
    return absl::FailedPreconditionError(
        fmt::format("the program returns no scalar '{}'", name));
  ABSL_ASSIGN_OR_RETURN(Tensor wide,
                        convertTensor(found->second, DType::F64, name));
  return wide.getElements<double>()[0];
}

static absl::StatusOr<std::vector<NamedTensors>>
unwrapBatches(const Session &session, std::string_view entry,
              const headwater_tensors *batches, size_t count) {
  if (count == 0)
    return absl::InvalidArgumentError("there is no batch");
  std::vector<NamedTensors> result(count);
  for (size_t i = 0; i < count; ++i) {
    ABSL_ASSIGN_OR_RETURN(result[i], unwrapInputs(session, entry, batches[i]));
  }
  return result;
}

static absl::Status requireAccumulation(const Session &session) {
  if (session.hasEntry(kUpdateEntry))
    return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the program's step takes one batch, and keeps no gradients\n"
      "note: compile it with --accumulate 2");
}

static absl::Status clearGradients(headwater_session &session) {
  if (session.sums == Sums::Zero)
    return absl::OkStatus();
  for (const StateInfo &state : session.runtime->getStates())
    if (isRunningSum(state))
      ABSL_RETURN_IF_ERROR(session.runtime->writeState(
          state.name, Tensor(state.dtype, state.shape)));
  session.sums = Sums::Zero;
  return absl::OkStatus();
}

static absl::StatusOr<double>
computeGradients(headwater_session &session,
                 const std::vector<NamedTensors> &batches) {
  ABSL_RETURN_IF_ERROR(requireAccumulation(*session.runtime));
  ABSL_RETURN_IF_ERROR(clearGradients(session));
  session.sums = Sums::Partial;
  for (const NamedTensors &batch : batches)
    ABSL_RETURN_IF_ERROR(session.runtime->call(kCountEntry, batch).status());
  double loss = 0;
  for (const NamedTensors &batch : batches) {
    ABSL_ASSIGN_OR_RETURN(NamedTensors outputs,
                          session.runtime->call(kStepEntry, batch));
    // The loss is the only output, and keeps the model's name for it.
    ABSL_ASSIGN_OR_RETURN(
        double share,
        getNumber(outputs, outputs.empty() ? "" : outputs.begin()->first));
    loss += share;
  }
  session.sums = Sums::Complete;
  return loss;
}

static absl::Status checkRate(float rate) {
  if (std::isfinite(rate) && rate >= 0)
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      fmt::format("the learning rate is {}", rate));
}

/// Runs the entry that changes the weights.
static absl::Status finishStep(headwater_session &session,
                               std::string_view entry, NamedTensors inputs,
                               float rate, headwater_step_result *result) {
  setScalar(inputs, kLearningRateInput, rate);
  ABSL_ASSIGN_OR_RETURN(NamedTensors outputs,
                        session.runtime->call(entry, inputs));
  ++session.steps;
  session.sums = Sums::Zero;
  ABSL_ASSIGN_OR_RETURN(double loss, getNumber(outputs, kLossOutput));
  ABSL_ASSIGN_OR_RETURN(double norm, getNumber(outputs, kGradNormOutput));
  if (result)
    *result = {static_cast<float>(loss), static_cast<float>(norm)};
  return absl::OkStatus();
}

headwater_error *headwater_step(headwater_session *session,
                                const headwater_tensors *batches, size_t count,
                                float rate, headwater_step_result *result) {
  return attempt({session, batches}, [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(
        auto given,
        unwrapBatches(*session->runtime, kStepEntry, batches, count));
    ABSL_RETURN_IF_ERROR(checkRate(rate));
    if (count == 1 && !session->runtime->hasEntry(kUpdateEntry))
      return finishStep(*session, kStepEntry, given[0], rate, result);
    ABSL_RETURN_IF_ERROR(computeGradients(*session, given).status());
    return finishStep(*session, kUpdateEntry, {}, rate, result);
  });
}

headwater_error *headwater_compute_gradients(headwater_session *session,
                                             const headwater_tensors *batches,
                                             size_t count, float *loss) {
  return attempt({session, batches, loss}, [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(
        auto given,
        unwrapBatches(*session->runtime, kStepEntry, batches, count));
    ABSL_ASSIGN_OR_RETURN(double total, computeGradients(*session, given));
    *loss = static_cast<float>(total);
    return absl::OkStatus();
  });
}

static absl::Status requireGradients(const headwater_session &session) {
  ABSL_RETURN_IF_ERROR(requireAccumulation(*session.runtime));
  if (session.sums == Sums::Complete)
    return absl::OkStatus();
  return absl::FailedPreconditionError(
      session.sums == Sums::Zero
          ? "no gradients have been computed since the last update"
          : "the last attempt to compute gradients has failed");
}

headwater_error *headwater_update(headwater_session *session, float rate,
                                  headwater_step_result *result) {
  return attempt({session}, [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(requireGradients(*session));
    ABSL_RETURN_IF_ERROR(checkRate(rate));
    return finishStep(*session, kUpdateEntry, {}, rate, result);
  });
}

headwater_error *headwater_read_gradient(headwater_session *session,
                                         const char *weight,
                                         headwater_tensor *gradient) {
  return attempt({session, weight, gradient}, [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(requireGradients(*session));
    absl::StatusOr<Tensor> sum =
        session->runtime->readState(weight + std::string(kGradientSumSuffix));
    if (absl::IsNotFound(sum.status()))
      return absl::NotFoundError(
          fmt::format("the program trains no weight named '{}'", weight));
    ABSL_RETURN_IF_ERROR(sum.status());
    *gradient = *session->publish(NamedTensors{{weight, *sum}}).items;
    return absl::OkStatus();
  });
}

headwater_error *headwater_evaluate(headwater_session *session,
                                    const headwater_tensors *batches,
                                    size_t count, float *loss) {
  return attempt({session, batches, loss}, [&]() -> absl::Status {
    Session &runtime = *session->runtime;
    ABSL_ASSIGN_OR_RETURN(
        auto given, unwrapBatches(runtime, kEvaluateEntry, batches, count));
    LossTally tally;
    for (const NamedTensors &batch : given) {
      ABSL_ASSIGN_OR_RETURN(auto outputs, runtime.call(kEvaluateEntry, batch));
      ABSL_RETURN_IF_ERROR(tally.add(outputs));
    }
    ABSL_ASSIGN_OR_RETURN(*loss, tally.getLoss(runtime, given[0]));
    return absl::OkStatus();
  });
}

uint64_t headwater_step_count(const headwater_session *session) {
  return session ? session->steps : 0;
}

//===----------------------------------------------------------------------===//
// Checkpoints
//===----------------------------------------------------------------------===//

headwater_error *headwater_save(headwater_session *session,
                                const char *folder) {
  return attempt({session, folder}, [&]() -> absl::Status {
    Session &runtime = *session->runtime;
    ABSL_RETURN_IF_ERROR(createCheckpointFolder(folder));
    return saveCheckpoint(runtime, folder,
                          {.step = session->steps,
                           .calls = runtime.getCallCount(),
                           .seed = runtime.getSeed()});
  });
}

headwater_error *headwater_restore(headwater_session *session,
                                   const char *folder) {
  return attempt({session, folder}, [&]() -> absl::Status {
    Session &runtime = *session->runtime;
    std::string path = getCheckpointPath(folder);
    ABSL_ASSIGN_OR_RETURN(Checkpoint checkpoint, readCheckpoint(path));
    ABSL_RETURN_IF_ERROR(addContext(restoreStates(runtime, checkpoint), path));
    runtime.setSeed(checkpoint.manifest.seed);
    runtime.setCallCount(checkpoint.manifest.calls);
    session->steps = checkpoint.manifest.step;
    // The session may be between the two halves of a step.
    session->sums = Sums::Partial;
    return clearGradients(*session);
  });
}
