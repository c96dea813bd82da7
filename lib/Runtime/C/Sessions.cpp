// The C API's functions that are not about training.

#include "Handles.h"

#include "headwater/Runtime/IO/File.h"
#include "headwater/Runtime/Training/Weights.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

using namespace headwater;
using namespace headwater::capi;

const char *headwater_version() { return HEADWATER_VERSION; }

headwater_error *headwater_probe(const char *device, const char **description) {
  return attempt({device, description}, [&]() -> absl::Status {
    const std::map<std::string_view, Target> targets = {
        {"cpu", Target::Cpu},
        {"cuda", Target::Cuda},
        {"emulated", Target::Emulated}};
    if (!targets.contains(device))
      return absl::InvalidArgumentError(fmt::format(
          "there is no device named '{}'; use cpu or cuda", device));
    absl::StatusOr<DeviceInfo> info = probeDevice(targets.at(device));
    if (!info.ok())
      return absl::UnavailableError(info.status().message());
    thread_local std::string text;
    text = fmt::format("{} ({})", info->name, fmt::join(info->features, " "));
    *description = text.c_str();
    return absl::OkStatus();
  });
}

headwater_error *headwater_open(const char *program, const char *weights,
                                headwater_session **session) {
  headwater_group alone = {.size = 1};
  return headwater_open_in_group(program, weights, &alone, session);
}

/// Copies what the session has not taken, so that the file is free to change.
static absl::Status keepOtherWeights(headwater_session &session,
                                     const TensorFile &file) {
  auto isState = [&](std::string_view name) {
    return session.runtime->getState(name).ok();
  };
  ABSL_RETURN_IF_ERROR(checkAdapters(file, isState));
  ABSL_ASSIGN_OR_RETURN(NamedTensors others, readWeights(file, isState));
  for (const auto &[name, mapped] : others) {
    Tensor copy(mapped.getDType(), mapped.getShape());
    std::ranges::copy(mapped.getBytes(), copy.getBytes().begin());
    session.otherWeights[name] = std::move(copy);
  }
  return absl::OkStatus();
}

headwater_error *headwater_open_in_group(const char *program,
                                         const char *weights,
                                         const headwater_group *group,
                                         headwater_session **session) {
  return attempt({program, group, session}, [&]() -> absl::Status {
    *session = nullptr;
    ABSL_ASSIGN_OR_RETURN(MappedFile file, MappedFile::open(program));
    auto opened = std::make_unique<headwater_session>();
    SessionOptions options = {.borrowWeights = false, .deferStates = !weights};
    ABSL_ASSIGN_OR_RETURN(options.group, unwrap(*group));
    std::unique_ptr<TensorFile> stored;
    if (weights) {
      ABSL_ASSIGN_OR_RETURN(stored, TensorFile::open(weights));
      // Every state has its value once the session is made.
      options.loadWeight = std::bind_front(&TensorFile::read, stored.get());
    }
    auto runtime = Session::create(
        {file.getText().begin(), file.getText().end()}, std::move(options));
    ABSL_RETURN_IF_ERROR(addContext(runtime.status(), program));
    opened->runtime = std::move(*runtime);
    if (stored)
      ABSL_RETURN_IF_ERROR(keepOtherWeights(*opened, *stored));
    *session = opened.release();
    return absl::OkStatus();
  });
}

void headwater_close(headwater_session *session) { delete session; }

static absl::Status requireEntry(const Session &session,
                                 std::string_view entry) {
  if (session.hasEntry(entry))
    return absl::OkStatus();
  return absl::NotFoundError(
      fmt::format("the program has no entry named '{}'", entry));
}

headwater_error *headwater_list_inputs(headwater_session *session,
                                       const char *entry,
                                       headwater_tensors *inputs) {
  return attempt({session, entry, inputs}, [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(requireEntry(*session->runtime, entry));
    decltype(session->published) list;
    for (const InputInfo &input : session->runtime->getInputs(entry)) {
      std::vector<int64_t> shape;
      for (std::optional<int64_t> extent : input.shape)
        shape.push_back(extent.value_or(-1));
      list.emplace_back(input.name, Tensor(input.dtype, shape, nullptr));
    }
    *inputs = session->publish(std::move(list));
    return absl::OkStatus();
  });
}

headwater_error *headwater_run(headwater_session *session, const char *entry,
                               headwater_tensors inputs,
                               headwater_tensors *outputs) {
  return attempt({session, entry, outputs}, [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(NamedTensors given,
                          unwrapInputs(*session->runtime, entry, inputs));
    ABSL_ASSIGN_OR_RETURN(NamedTensors results,
                          session->runtime->call(entry, given));
    *outputs = session->publish(results);
    return absl::OkStatus();
  });
}

headwater_error *headwater_seed(headwater_session *session, uint64_t seed,
                                uint64_t calls) {
  return attempt({session}, [&] {
    session->runtime->setSeed(seed);
    session->runtime->setCallCount(calls);
    return absl::OkStatus();
  });
}

int64_t headwater_peak_bytes(const headwater_session *session) {
  return session ? session->runtime->getPeakBytes() : 0;
}

//===----------------------------------------------------------------------===//
// State
//===----------------------------------------------------------------------===//

static headwater_state_kind getKind(const StateInfo &state) {
  if (state.kind != format::StateKind::Weight)
    return HEADWATER_OPTIMIZER_STATE;
  return state.updated ? HEADWATER_UPDATED_WEIGHTS : HEADWATER_FIXED_WEIGHTS;
}

headwater_error *headwater_list_states(headwater_session *session, int kinds,
                                       headwater_tensors *states) {
  return attempt({session, states}, [&] {
    decltype(session->published) list;
    for (const StateInfo &state : session->runtime->getStates())
      if (kinds & getKind(state))
        list.emplace_back(state.name,
                          Tensor(state.dtype, state.shape, nullptr));
    *states = session->publish(std::move(list));
    return absl::OkStatus();
  });
}

headwater_error *headwater_list_used_states(headwater_session *session,
                                            const char *entry,
                                            headwater_tensors *states) {
  return attempt({session, entry, states}, [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(requireEntry(*session->runtime, entry));
    std::vector<std::string> used = session->runtime->getUsedStates(entry);
    decltype(session->published) list;
    for (const StateInfo &state : session->runtime->getStates())
      if (std::ranges::binary_search(used, state.name))
        list.emplace_back(state.name,
                          Tensor(state.dtype, state.shape, nullptr));
    *states = session->publish(std::move(list));
    return absl::OkStatus();
  });
}

headwater_error *headwater_read_state(headwater_session *session,
                                      const char *name,
                                      headwater_tensor *value) {
  return attempt({session, name, value}, [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(Tensor state, session->runtime->readState(name));
    *value = *session->publish(NamedTensors{{name, state}}).items;
    return absl::OkStatus();
  });
}

headwater_error *headwater_write_state(headwater_session *session,
                                       const headwater_tensor *value) {
  return attempt({session, value}, [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(Tensor state, unwrap(*value));
    return session->runtime->writeState(value->name, state);
  });
}

headwater_error *headwater_save_weights(headwater_session *session,
                                        const char *path) {
  return attempt({session, path}, [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(checkWritableTensorFile(path));
    NamedTensors weights = session->otherWeights;
    for (const StateInfo &state : session->runtime->getStates()) {
      if (state.kind != format::StateKind::Weight)
        continue;
      ABSL_ASSIGN_OR_RETURN(weights[state.name],
                            session->runtime->readState(state.name));
    }
    return writeTrainedWeights(path, weights);
  });
}

//===----------------------------------------------------------------------===//
// Sharing the device
//===----------------------------------------------------------------------===//

headwater_error *headwater_bind_states(headwater_session *session,
                                       headwater_tensors states) {
  return attempt({session}, [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(NamedTensors given, unwrap(states));
    return session->runtime->bindStates(given);
  });
}

headwater_error *headwater_weights_changed(headwater_session *session) {
  return attempt({session}, [&] {
    session->runtime->markWeightsChanged();
    return absl::OkStatus();
  });
}

headwater_error *headwater_set_stream(headwater_session *session,
                                      void *stream) {
  return attempt({session}, [&] {
    session->runtime->setStream(stream);
    return absl::OkStatus();
  });
}

headwater_error *headwater_launch(headwater_session *session, const char *entry,
                                  headwater_tensors inputs, int64_t frame,
                                  headwater_tensors *outputs) {
  return attempt({session, entry, outputs}, [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(NamedTensors given, unwrap(inputs));
    ABSL_ASSIGN_OR_RETURN(
        NamedTensors results,
        session->runtime->launch(entry, std::move(given), frame));
    *outputs = session->publish(results);
    return absl::OkStatus();
  });
}

headwater_error *headwater_copy(headwater_session *session,
                                headwater_tensors sources,
                                void *const *targets) {
  if (session && sources.count == 0)
    return nullptr;
  return attempt({session, sources.items, targets}, [&]() -> absl::Status {
    std::vector<Transfer> transfers;
    for (size_t i = 0; i < sources.count; ++i) {
      ABSL_ASSIGN_OR_RETURN(Tensor source, unwrap(sources.items[i]));
      if (targets[i])
        transfers.push_back(
            {targets[i], sources.items[i].data, std::ssize(source.getBytes())});
    }
    return session->runtime->copy(transfers);
  });
}

headwater_error *headwater_wait(headwater_session *session) {
  return attempt({session}, [&] { return session->runtime->wait(); });
}

headwater_error *headwater_release_memory(headwater_session *session,
                                          const int64_t *kept, size_t count) {
  return attempt({session}, [&] {
    return session->runtime->releaseMemory({kept, kept ? count : 0});
  });
}
