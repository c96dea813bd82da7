// The training loop: batches in; steps, records and checkpoints out.

#include "headwater/Runtime/Training/Train.h"

#include "Batching.h"
#include "Channels.h"
#include "NonFinite.h"

#include "headwater/Runtime/Device.h"
#include "headwater/Runtime/IO/File.h"
#include "headwater/Runtime/Training/Checkpoint.h"
#include "headwater/Runtime/Training/Evaluation.h"
#include "headwater/Runtime/Training/Report.h"

#include <absl/crc/crc32c.h>
#include <absl/status/status_macros.h>
#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>

using namespace headwater;
using format::StateKind;
using Clock = std::chrono::steady_clock;

namespace {
/// While it lives, a first SIGINT, SIGTERM or SIGHUP only sets a flag. A second
/// one gets the usual treatment.
class DeferredInterrupt {
public:
  DeferredInterrupt() {
    pending = false;
    for (auto &[signal, usual] : handlers) {
      usual = std::signal(signal, handle);
      // As under nohup.
      if (usual == SIG_IGN)
        std::signal(signal, usual);
    }
  }
  DeferredInterrupt(const DeferredInterrupt &) = delete;
  ~DeferredInterrupt() { restore(); }

  static bool isPending() { return pending; }

private:
  static void restore() {
    for (auto [signal, usual] : handlers)
      std::signal(signal, usual);
  }
  static void handle(int signal) {
    pending = true;
    // A terminal that closes sends it twice: through the shell, and itself.
    if (signal != SIGHUP)
      restore();
  }

  static inline std::atomic<bool> pending;
  static inline std::pair<int, void (*)(int)> handlers[] = {
      {SIGINT, SIG_DFL}, {SIGTERM, SIG_DFL}, {SIGHUP, SIG_DFL}};
};

using Checksums = decltype(Manifest::fixedWeights);

/// One run of `train`.
class Trainer {
public:
  Trainer(Session &session, Dataset &dataset, std::optional<Dataset> &evalSet,
          const TrainingOptions &options, Checksums fixedWeights)
      : session(session), dataset(dataset), evalSet(evalSet), options(options),
        fixedWeights(std::move(fixedWeights)),
        batching(dataset, options.accumulate, session),
        display(/*isShown=*/isFirstRank()) {}

  absl::StatusOr<NamedTensors> run();

  /// The step that stopped the run, if some node is to blame.
  std::optional<FailedStep> failedStep;

private:
  bool isFirstRank() const { return session.getRank().index == 0; }
  int64_t countSteps() const;
  absl::Status start();
  absl::Status runSteps();
  absl::StatusOr<NamedTensors> callStep(MicroBatches &batches, double rate);
  absl::StatusOr<StepRecord> runStep(MicroBatches batches);
  absl::Status failOnNonFinite(const StepRecord &record, MicroBatches batches);
  absl::Status evaluateIfDue(StepRecord &record);

  Manifest getManifest() const;
  absl::Status readStates(StateKind kind, NamedTensors &states);
  absl::Status saveIfNew();
  absl::Status saveAndFail(const absl::Status &error);
  absl::Status restoreCheckpoint();

  Session &session;
  Dataset &dataset;
  std::optional<Dataset> &evalSet;
  const TrainingOptions &options;
  Checksums fixedWeights;
  Batching batching;
  int64_t totalSteps = 0, stepsDone = 0;
  /// Where the next step's rows begin.
  int64_t position = 0;
  /// The step that the checkpoint on disk has reached, if this run knows it.
  std::optional<int64_t> savedStep;
  /// Whether some rank has been asked to stop.
  bool isInterrupted = false;
  ProgressDisplay display;
};
} // namespace

/// Whether the program's step is made of micro-batches.
static bool accumulates(const Session &session) {
  return !session.getInputs(kUpdateEntry).empty();
}

static std::string describeBatches(const Manifest &manifest) {
  return fmt::format("{} rows with --batch-size {} --seed {}{}", manifest.rows,
                     manifest.batchSize / std::max<uint64_t>(manifest.ranks, 1),
                     manifest.seed, manifest.shuffle ? "" : " --no-shuffle");
}

/// The length of the whole run, with the steps that are done.
int64_t Trainer::countSteps() const {
  if (options.steps && !options.epochs)
    return *options.steps;
  int64_t left = batching.countSteps(position, options.epochs.value_or(1));
  int64_t steps = stepsDone + std::min(left, INT64_MAX - stepsDone);
  return std::min(steps, options.steps.value_or(steps));
}

//===----------------------------------------------------------------------===//
// Steps
//===----------------------------------------------------------------------===//

/// Unless the data is to blame, keeps what it takes to repeat the step.
absl::Status Trainer::failOnNonFinite(const StepRecord &record,
                                      MicroBatches batches) {
  std::optional<std::string> input;
  for (const Dataset::Batch &batch : batches)
    input = input ? input : findNonFiniteInput(batch.tensors);
  std::string message = describeNonFinite(record) + "\nnote: ";
  message += input ? fmt::format("in this batch of {}, '{}' holds NaN or "
                                 "infinity",
                                 options.data, *input)
                   : getNonFiniteAdvice(record);
  if (savedStep)
    message += fmt::format("\nnote: {} still holds step {}", options.checkpoint,
                           *savedStep);
  ABSL_RETURN_IF_ERROR(session.agreeOn(input ? absl::OutOfRangeError(message)
                                             : absl::OkStatus()));
  if (session.getRank().size > 1)
    return session.agreeOn(absl::OutOfRangeError(
        message + "\nnote: the same run on one rank, with --accumulate to keep "
                  "the batch, names the node where it begins"));

  // The calls on the micro-batches were the last, but for that of the update.
  uint64_t call =
      session.getCallCount() - batches.size() - accumulates(session);
  FailedStep &step = failedStep.emplace();
  for (Dataset::Batch &batch : batches) {
    if (batches.size() == 1 || !hasOnlyIgnoredLabels(batch.tensors))
      step.batches.push_back({std::move(batch.tensors), call});
    ++call;
  }
  ABSL_RETURN_IF_ERROR(readStates(StateKind::Weight, step.weights));
  return absl::OutOfRangeError(message);
}

absl::StatusOr<NamedTensors> Trainer::callStep(MicroBatches &batches,
                                               double rate) {
  setScalar(batches[0].tensors, kLearningRateInput, rate);
  if (!accumulates(session))
    return session.call(kStepEntry, batches[0].tensors);
  for (std::string_view entry : {kCountEntry, kStepEntry})
    for (const Dataset::Batch &batch : batches)
      ABSL_RETURN_IF_ERROR(session.call(entry, batch.tensors).status());
  return session.call(kUpdateEntry, batches[0].tensors);
}

absl::StatusOr<StepRecord> Trainer::runStep(MicroBatches batches) {
  StepRecord record{.step = stepsDone + 1,
                    .epoch = batching.getEpoch(position) + 1,
                    .rows = batching.countRows(position),
                    .learningRate =
                        options.schedule.getRate(stepsDone, totalSteps)};
  absl::StatusOr<NamedTensors> outputs = callStep(batches, record.learningRate);
  if (!outputs.ok())
    return saveAndFail(
        addContext(outputs.status(),
                   fmt::format("{}, step {}", options.data, record.step)));

  ABSL_ASSIGN_OR_RETURN(record.loss, getScalar(*outputs, kLossOutput));
  ABSL_ASSIGN_OR_RETURN(record.gradNorm, getScalar(*outputs, kGradNormOutput));
  record.peakBytes = session.getPeakBytes();

  std::array<double, 2> votes = {};
  auto &[interrupts, labelled] = votes;
  interrupts = DeferredInterrupt::isPending();
  for (const Dataset::Batch &batch : batches)
    labelled += batch.numRows > 0 && !lacksLabels(record, batch.tensors);
  ABSL_RETURN_IF_ERROR(session.sumOverRanks(votes));
  isInterrupted = interrupts > 0;
  record.skipped = labelled == 0;

  // An overflow is how the loss scale finds its level, until it has none left.
  if (outputs->contains(kLossScaleOutput)) {
    ABSL_ASSIGN_OR_RETURN(record.lossScale,
                          getScalar(*outputs, kLossScaleOutput));
  }
  bool mayOverflow = record.lossScale.value_or(0) > 1;
  if (!record.skipped && !(std::isfinite(record.loss) &&
                           (std::isfinite(record.gradNorm) || mayOverflow)))
    return failOnNonFinite(record, std::move(batches));
  return record;
}

absl::Status Trainer::evaluateIfDue(StepRecord &record) {
  bool isDue = options.evalEvery ? record.step % *options.evalEvery == 0
                                 : batching.startsEpoch(position);
  if (!evalSet || (!isDue && record.step != totalSteps))
    return absl::OkStatus();
  absl::StatusOr<float> loss = evaluate(session, *evalSet);
  if (loss.ok())
    record.evalLoss = *loss;
  return addContext(loss.status(), options.evalData);
}

absl::Status Trainer::runSteps() {
  constexpr int64_t mostSkipsReported = 10;
  StepLog log(isFirstRank() ? options.log : "", stepsDone);
  DeferredInterrupt interrupt;
  int64_t skipped = 0;
  bool isOverBudget = false;

  // Each batch is gathered, and sent to the device, while the step before it
  // runs.
  auto fetch = [&](int64_t from) {
    return std::async([this, from] { return batching.fetch(from); });
  };
  auto next = fetch(position);
  while (stepsDone < totalSteps && !isInterrupted) {
    Clock::time_point start = Clock::now();
    ABSL_ASSIGN_OR_RETURN(MicroBatches batches, next.get());
    if (stepsDone + 1 < totalSteps)
      next = fetch(position + batching.countRows(position));
    ABSL_ASSIGN_OR_RETURN(StepRecord record, runStep(std::move(batches)));
    record.milliseconds =
        std::chrono::duration<double, std::milli>(Clock::now() - start).count();
    ++stepsDone;
    position += record.rows;
    absl::Status evaluated = evaluateIfDue(record);

    if (record.skipped && ++skipped <= mostSkipsReported)
      display.note(fmt::format(
          "warning: step {} is skipped: its batch has no label", record.step));
    if (options.memoryBudget && record.peakBytes > options.memoryBudget &&
        !std::exchange(isOverBudget, true))
      display.note(fmt::format(
          "warning: by step {} the run has taken {}, which is over "
          "--memory-budget; that was planned for training on the file's first "
          "batch",
          record.step, formatBytes(record.peakBytes)));
    display.show(record);
    ABSL_RETURN_IF_ERROR(log.append(record));
    if (!evaluated.ok())
      return saveAndFail(evaluated);
    if (stepsDone % options.checkpointEvery == 0)
      ABSL_RETURN_IF_ERROR(saveIfNew());
  }
  if (skipped > 0 && skipped == stepsDone)
    display.note("warning: no batch had a label, so nothing was trained");
  else if (skipped > mostSkipsReported)
    display.note(fmt::format(
        "warning: {} steps in all were skipped for lack of a label", skipped));

  ABSL_RETURN_IF_ERROR(saveIfNew());
  if (stepsDone >= totalSteps)
    return absl::OkStatus();
  return session.agreeOn(absl::CancelledError(fmt::format(
      "interrupted after step {}\nnote: {}", stepsDone,
      savedStep ? fmt::format("it is saved in {}; add --resume to go on",
                              options.checkpoint)
                : "nothing is saved, since there is no --checkpoint")));
}

static absl::StatusOr<std::vector<CommandTiming>>
profileFirstBatch(Session &session, Dataset &dataset) {
  ABSL_ASSIGN_OR_RETURN(Dataset::Batch batch, dataset.getBatch(0));
  setScalar(batch.tensors, kLearningRateInput, 0);
  setScalar(batch.tensors, kShareInput, 1);
  return session.profile(kStepEntry, batch.tensors);
}

/// Finds where the run begins and ends, and says so.
absl::Status Trainer::start() {
  ABSL_RETURN_IF_ERROR(session.agreeOn(restoreCheckpoint()));
  if (!savedStep && !options.moments.empty()) {
    ABSL_ASSIGN_OR_RETURN(bool fit, inheritMoments(session, options.moments));
    display.note(
        fit ? "from the artifacts: Adam's moments"
            : "warning: the artifacts' moments are left out, since "
              "this run has another optimizer, or trains other weights");
  }
  totalSteps = countSteps();
  ABSL_RETURN_IF_ERROR(session.requireSame(
      fmt::format("{} {} {} {} {} {} {}", describeBatches(getManifest()),
                  position, stepsDone, totalSteps,
                  options.schedule.getRate(totalSteps / 2, totalSteps),
                  options.checkpoint.empty() ? 0 : options.checkpointEvery,
                  evalSet ? options.evalEvery.value_or(0) : -1),
      "the ranks differ in their flags, their data or their checkpoint\nnote: "
      "give each the whole data file, and a checkpoint folder that all can "
      "see"));
  display.setTotalSteps(totalSteps);

  int ranks = session.getRank().size;
  display.note(fmt::format(
      "data: {} rows in batches of {}{}; {} steps", dataset.getNumRows(),
      dataset.getBatchSize(),
      ranks > 1 ? fmt::format(" on each of {} ranks", ranks) : "", totalSteps));
  if (int64_t dropped = dataset.getNumDroppedRows())
    display.note(fmt::format("warning: each epoch leaves out {} of the rows, "
                             "since the model's batch size is fixed",
                             dropped));
  if (int64_t dropped = evalSet ? evalSet->getNumDroppedRows() : 0)
    display.note(fmt::format("warning: evaluation leaves out {} of the rows, "
                             "since the model's batch size is fixed",
                             dropped));
  return absl::OkStatus();
}

absl::StatusOr<NamedTensors> Trainer::run() {
  ABSL_RETURN_IF_ERROR(start());
  ABSL_RETURN_IF_ERROR(runSteps());

  // The profile takes one more step, which must not reach the result.
  NamedTensors weights;
  if (isFirstRank())
    ABSL_RETURN_IF_ERROR(readStates(StateKind::Weight, weights));
  if (options.profile) {
    ABSL_ASSIGN_OR_RETURN(auto timings, profileFirstBatch(session, dataset));
    if (isFirstRank())
      fmt::print("{}", formatProfile(timings));
  }
  return weights;
}

//===----------------------------------------------------------------------===//
// Checkpoints
//===----------------------------------------------------------------------===//

Manifest Trainer::getManifest() const {
  return {.step = uint64_t(stepsDone),
          .calls = session.getCallCount(),
          .seed = options.seed,
          .rows = uint64_t(dataset.getNumRows()),
          .batchSize = uint64_t(batching.getStepSize()),
          .shuffle = options.shuffle,
          .ranks = uint64_t(session.getRank().size),
          .position = position,
          .fixedWeights = fixedWeights};
}

absl::Status Trainer::readStates(StateKind kind, NamedTensors &states) {
  for (const std::string &name : session.getUpdatedStates(kind)) {
    ABSL_ASSIGN_OR_RETURN(states[name], session.readState(name));
  }
  return absl::OkStatus();
}

absl::Status Trainer::saveIfNew() {
  if (options.checkpoint.empty() || savedStep == stepsDone)
    return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(
      saveCheckpoint(session, options.checkpoint, getManifest()));
  savedStep = stepsDone;
  return absl::OkStatus();
}

/// Bad data has changed no weight, so the steps before it are worth keeping.
/// Ranks save together, and the others do not know of the error.
absl::Status Trainer::saveAndFail(const absl::Status &error) {
  if (!absl::IsInvalidArgument(error) || options.checkpoint.empty() ||
      stepsDone == 0 || session.getRank().size > 1 || !saveIfNew().ok())
    return error;
  return {error.code(),
          fmt::format("{}\nnote: step {} is saved in {}", error.message(),
                      stepsDone, options.checkpoint)};
}

absl::Status Trainer::restoreCheckpoint() {
  std::string path = getCheckpointPath(options.checkpoint);
  if (options.checkpoint.empty() || !std::filesystem::exists(path))
    return absl::OkStatus();
  if (!options.resume) {
    display.note(fmt::format(
        "warning: {} will be replaced; --resume would go on from it", path));
    return absl::OkStatus();
  }

  ABSL_ASSIGN_OR_RETURN(Checkpoint checkpoint, readCheckpoint(path));
  const Manifest &saved = checkpoint.manifest;
  // Other ranks go on from the same row, with whatever batch they make.
  Manifest own = getManifest(), expected = saved;
  if (saved.ranks != own.ranks)
    std::tie(expected.ranks, expected.batchSize) = {own.ranks, own.batchSize};
  // A caller of the C API draws its batches itself, and records none.
  if (saved.rows > 0 && describeBatches(expected) != describeBatches(own))
    return absl::FailedPreconditionError(
        fmt::format("{}: it was trained on {}, but this run has {}{}", path,
                    describeBatches(saved), describeBatches(own),
                    options.accumulate > 1
                        ? "\nnote: these sizes are multiplied by --accumulate"
                        : ""));

  constexpr uint64_t most = uint64_t{1} << 62;
  savedStep = stepsDone = int64_t(std::min(saved.step, most));
  position = int64_t(std::min(
      saved.position.value_or(batching.getPositionAfter(stepsDone)), most));
  if (options.steps && stepsDone > *options.steps)
    return absl::FailedPreconditionError(
        fmt::format("{}: it has reached step {}, but this run ends at {}; with "
                    "--resume, --steps is the total",
                    path, saved.step, *options.steps));
  if (int64_t epochs = options.epochs.value_or(options.steps ? INT64_MAX : 1);
      batching.getEpoch(position - 1) >= epochs)
    return absl::FailedPreconditionError(
        fmt::format("{}: it has reached epoch {}, but this run ends with epoch "
                    "{}; with --resume, --epochs is the total",
                    path, batching.getEpoch(position - 1) + 1, epochs));
  session.setCallCount(saved.calls);
  ABSL_RETURN_IF_ERROR(addContext(restoreStates(session, checkpoint), path));
  for (const auto &[name, checksum] : saved.fixedWeights)
    if (fixedWeights.contains(name) && fixedWeights[name] != checksum)
      return absl::FailedPreconditionError(fmt::format(
          "{}: it was trained with another '{}', which it does not hold\nnote: "
          "resume with the model or --weights that the run began with",
          path, name));
  if (saved.batchSize != own.batchSize)
    display.note(
        fmt::format("warning: a step had {} rows on {} ranks, and now has {}",
                    saved.batchSize, saved.ranks, own.batchSize));
  display.note(fmt::format("resuming after step {}", stepsDone));
  return absl::OkStatus();
}

//===----------------------------------------------------------------------===//
// Entry points
//===----------------------------------------------------------------------===//

/// Whether a file's start shows it to be weights, a model or the like.
static bool isBinaryFile(const std::string &path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored))
    return false;
  std::array<char, 1024> start;
  std::ifstream file(path, std::ios::binary);
  file.read(start.data(), start.size());
  return std::any_of(start.begin(), start.begin() + file.gcount(),
                     [](char c) { return c >= 0 && c < '\t'; });
}

absl::Status headwater::checkTrainingFiles(const TrainingOptions &options) {
  ABSL_RETURN_IF_ERROR(TensorFile::open(options.data).status());
  if (!options.evalData.empty())
    ABSL_RETURN_IF_ERROR(TensorFile::open(options.evalData).status());
  if (!options.checkpoint.empty())
    ABSL_RETURN_IF_ERROR(createCheckpointFolder(options.checkpoint));
  if (options.log.empty())
    return absl::OkStatus();
  std::error_code ignored;
  if (std::filesystem::equivalent(options.log, options.data, ignored) ||
      std::filesystem::equivalent(options.log, options.evalData, ignored))
    return absl::InvalidArgumentError(
        fmt::format("{}: the log would overwrite the data", options.log));
  if (isBinaryFile(options.log))
    return absl::InvalidArgumentError(fmt::format(
        "{}: the log would overwrite a file that is not text", options.log));
  return checkWritable(options.log);
}

/// Whether the entry takes the shape of a full batch and not that of an epoch's
/// last, as when a loop over the rows has been unrolled.
static bool refusesShortBatch(const Session &session, std::string_view entry,
                              Dataset &dataset) {
  auto takes = [&](int64_t position) {
    absl::StatusOr<Dataset::Batch> batch = dataset.getBatch(position);
    if (!batch.ok())
      return true;
    for (std::string_view name : {kLearningRateInput, kShareInput})
      setScalar(batch->tensors, name, 1);
    return session.takesShapes(entry, batch->tensors);
  };
  int64_t rows = dataset.getRowsPerEpoch(),
          rest = rows % dataset.getBatchSize();
  return rest > 0 && !takes(rows - rest) && takes(0);
}

static absl::StatusOr<Dataset> openData(const std::string &path,
                                        const Session &session,
                                        std::string_view entry,
                                        const Dataset::Options &batching) {
  std::vector<InputInfo> inputs = session.getInputs(entry);
  std::erase_if(inputs, [](const InputInfo &input) {
    return input.name == kLearningRateInput || input.name == kShareInput;
  });
  ABSL_ASSIGN_OR_RETURN(auto file, TensorFile::open(path));
  ABSL_ASSIGN_OR_RETURN(Dataset dataset,
                        Dataset::create(*file, inputs, batching));
  if (refusesShortBatch(session, entry, dataset))
    dataset.dropShortBatches();
  return dataset;
}

static absl::StatusOr<Checksums>
sumFixedWeights(const Session &session, const WeightLoader &loadWeight) {
  Checksums checksums;
  for (const StateInfo &state : session.getStates()) {
    if (state.kind != StateKind::Weight || state.updated)
      continue;
    ABSL_ASSIGN_OR_RETURN(Tensor weight, loadWeight(state.name));
    std::span bytes = weight.getBytes();
    checksums[state.name] = static_cast<uint32_t>(absl::ComputeCrc32c(
        {reinterpret_cast<const char *>(bytes.data()), bytes.size()}));
  }
  return checksums;
}

/// The device's memory is free again when this returns.
static absl::StatusOr<NamedTensors>
runSession(ProgramBytes program, SessionOptions sessionOptions,
           const TrainingOptions &options,
           std::optional<FailedStep> &failedStep) {
  sessionOptions.seed = options.seed;
  WeightLoader loadWeight = sessionOptions.loadWeight;
  ABSL_ASSIGN_OR_RETURN(
      auto session,
      Session::create(std::move(program), std::move(sessionOptions)));

  if (options.accumulate > 1 && !accumulates(*session))
    return absl::FailedPreconditionError(
        "--accumulate needs a program that was compiled with --accumulate");

  Dataset::Options batching{.batchSize = options.batchSize};
  std::optional<Dataset> evalSet;
  if (!options.evalData.empty()) {
    auto opened =
        openData(options.evalData, *session, kEvaluateEntry, batching);
    ABSL_RETURN_IF_ERROR(session->agreeOn(opened.status()));
    evalSet = *std::move(opened);
  }
  if (options.shuffle)
    batching.shuffleSeed = options.seed;
  auto dataset = openData(options.data, *session, kStepEntry, batching);
  ABSL_RETURN_IF_ERROR(session->agreeOn(dataset.status()));

  Checksums fixedWeights;
  if (!options.checkpoint.empty()) {
    ABSL_ASSIGN_OR_RETURN(fixedWeights, sumFixedWeights(*session, loadWeight));
  }
  Trainer trainer(*session, *dataset, evalSet, options, fixedWeights);
  absl::StatusOr<NamedTensors> weights = trainer.run();
  failedStep = std::move(trainer.failedStep);
  return weights;
}

absl::StatusOr<NamedTensors> headwater::train(ProgramBytes program,
                                              SessionOptions sessionOptions,
                                              const TrainingOptions &options,
                                              const ExplainFailure &explain) {
  ABSL_RETURN_IF_ERROR(checkTrainingFiles(options));
  std::optional<FailedStep> failedStep;
  Group group = sessionOptions.group;
  absl::StatusOr<NamedTensors> weights = runSession(
      std::move(program), std::move(sessionOptions), options, failedStep);
  if (Session::isAgreed(weights.status()))
    return leaveWithError(group, weights.status(), group.rank.index == 0);
  if (group.channel && weights.ok())
    ABSL_RETURN_IF_ERROR(group.channel->leave());
  if (group.rank.size > 1 && !weights.ok())
    return addContext(weights.status(),
                      fmt::format("rank {}", group.rank.index));
  if (!failedStep)
    return weights;
  return absl::Status(
      weights.status().code(),
      fmt::format("{}\nnote: {}", weights.status().message(),
                  explain ? explain(*failedStep)
                          : "`headwater train`, with the model and the same "
                            "flags, names the node where it begins"));
}

absl::StatusOr<std::vector<CommandTiming>>
headwater::profileStep(ProgramBytes program, SessionOptions sessionOptions,
                       const TrainingOptions &options) {
  ABSL_ASSIGN_OR_RETURN(
      auto session,
      Session::create(std::move(program), std::move(sessionOptions)));
  ABSL_ASSIGN_OR_RETURN(Dataset dataset,
                        openData(options.data, *session, kStepEntry,
                                 {.batchSize = options.batchSize}));
  // The first run pays for start-up.
  ABSL_RETURN_IF_ERROR(profileFirstBatch(*session, dataset).status());
  constexpr size_t rounds = 5;
  std::array<std::vector<CommandTiming>, rounds> all;
  for (std::vector<CommandTiming> &timings : all) {
    ABSL_ASSIGN_OR_RETURN(timings, profileFirstBatch(*session, dataset));
    // Counts that depend on the weights may change the commands.
    if (timings.size() != all.front().size())
      return all.front();
  }
  for (size_t command = 0; command < all.front().size(); ++command) {
    std::array<double, rounds> times;
    std::ranges::transform(all, times.begin(), [&](const auto &timings) {
      return timings[command].milliseconds;
    });
    std::ranges::sort(times);
    all.front()[command].milliseconds = times[rounds / 2];
  }
  return all.front();
}
