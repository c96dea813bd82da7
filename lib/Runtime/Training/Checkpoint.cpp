// The checkpoint format. Stored checkpoints must keep opening.

#include "headwater/Runtime/Training/Checkpoint.h"

#include "headwater/Runtime/IO/File.h"
#include "headwater/Runtime/IO/TensorFile.h"
#include "headwater/Runtime/Session.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

#include <charconv>
#include <cinttypes>
#include <filesystem>
#include <random>

using namespace headwater;
namespace fs = std::filesystem;

static constexpr const char *kVersionKey = "headwater_checkpoint";
static constexpr uint64_t kVersion = 1;

static constexpr const char *kShuffleKey = "shuffle";
/// These may be missing.
static constexpr const char *kRanksKey = "ranks";
static constexpr const char *kPositionKey = "position";
static constexpr const char *kShardsKey = "shards";
/// In a shard: the name that it was saved under.
static constexpr const char *kShardNameKey = "name";
/// Before the name of a weight that is not trained.
static constexpr std::string_view kChecksumPrefix = "crc32c.";
static constexpr std::pair<const char *, uint64_t Manifest::*> kNumbers[] = {
    {"step", &Manifest::step},
    {"calls", &Manifest::calls},
    {"seed", &Manifest::seed},
    {"rows", &Manifest::rows},
    {"batch_size", &Manifest::batchSize}};

std::string headwater::getCheckpointPath(const std::string &folder) {
  return fs::path(folder) / "checkpoint.safetensors";
}

absl::Status headwater::createCheckpointFolder(const std::string &folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error)
    return absl::InvalidArgumentError(
        fmt::format("{}: cannot create the checkpoint's folder: {}", folder,
                    error.message()));
  return checkWritable(getCheckpointPath(folder));
}

static bool namesRunningSum(std::string_view name) {
  return name.ends_with(kSumSuffix) || name.starts_with(kCountPrefix);
}

bool headwater::isRunningSum(const StateInfo &state) {
  return state.kind == format::StateKind::Optimizer &&
         namesRunningSum(state.name);
}

bool headwater::holdsOptimizerState(const TensorFile &file,
                                    std::string_view name) {
  if (!file.getMetadata().contains(kVersionKey))
    return false;
  for (std::string_view suffix :
       {kMeanSuffix, kVarianceSuffix, kMomentumSuffix})
    if (name.ends_with(suffix) &&
        file.contains(name.substr(0, name.size() - suffix.size())))
      return true;
  return std::ranges::count(kCorrections, name) != 0 || name == kLossScale ||
         name == kLossScaleStreak || name == "loss.sum" ||
         name.starts_with(kCountPrefix) || name.ends_with(kGradientSumSuffix);
}

static std::vector<StateInfo> listStoredStates(const Session &session) {
  std::vector<StateInfo> states = session.getStates();
  std::erase_if(states, [](const StateInfo &state) {
    return !state.updated || isRunningSum(state);
  });
  return states;
}

/// Adapters mean what they were trained to only with these.
static std::vector<StateInfo> listScales(const Session &session) {
  std::vector<StateInfo> states = session.getStates();
  std::erase_if(states, [](const StateInfo &state) {
    return state.updated || !state.name.ends_with(kScaleSuffix);
  });
  return states;
}

/// Each save has its own tag, so it overwrites no shard of the one before.
static std::string getShardName(uint64_t tag, uint64_t rank) {
  return fmt::format("shard-{}-{}.safetensors", tag, rank);
}

//===----------------------------------------------------------------------===//
// Saving
//===----------------------------------------------------------------------===//

static absl::Status writeStates(Session &session,
                                std::span<const StateInfo> states,
                                const std::string &path,
                                const Metadata &metadata) {
  NamedTensors tensors;
  for (const StateInfo &state : states) {
    ABSL_ASSIGN_OR_RETURN(tensors[state.name], session.readState(state.name));
  }
  return writeSafetensors(path, tensors, metadata);
}

static Metadata describe(const Manifest &manifest) {
  Metadata metadata = {{kVersionKey, fmt::to_string(kVersion)},
                       {kShuffleKey, manifest.shuffle ? "1" : "0"},
                       {kRanksKey, fmt::to_string(manifest.ranks)}};
  for (auto [key, field] : kNumbers)
    metadata[key] = fmt::to_string(manifest.*field);
  if (manifest.position)
    metadata[kPositionKey] = fmt::to_string(*manifest.position);
  for (const auto &[name, checksum] : manifest.fixedWeights)
    metadata[std::string(kChecksumPrefix) + name] = fmt::to_string(checksum);
  return metadata;
}

static void removeOtherShards(const fs::path &folder, uint64_t kept) {
  std::error_code error;
  for (fs::directory_iterator file(folder, error);
       !error && file != fs::directory_iterator(); file.increment(error)) {
    std::string name = file->path().filename();
    uint64_t tag = 0, rank = 0;
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion)
    std::sscanf(name.c_str(), "shard-%" SCNu64 "-%" SCNu64, &tag, &rank);
    if (std::error_code ignored; name == getShardName(tag, rank) && tag != kept)
      fs::remove(file->path(), ignored);
  }
}

absl::Status headwater::saveCheckpoint(Session &session,
                                       const std::string &folder,
                                       Manifest manifest) {
  auto [rank, ranks] = session.getRank();
  manifest.ranks = ranks;
  Metadata metadata = describe(manifest);
  std::vector<StateInfo> whole = listScales(session), sharded;
  for (StateInfo &state : listStoredStates(session))
    (state.sharded && ranks > 1 ? sharded : whole).push_back(std::move(state));

  uint64_t tag = 0;
  fs::path shard;
  absl::Status status;
  if (!sharded.empty()) {
    double drawn = std::random_device()() + 1.0;
    ABSL_RETURN_IF_ERROR(session.sumOverRanks({&drawn, 1}));
    tag = static_cast<uint64_t>(drawn);
    metadata[kShardsKey] = fmt::to_string(tag);
    shard = fs::path(folder) / getShardName(tag, rank);
    status = session.agreeOn(writeStates(session, sharded, shard,
                                         {{kShardNameKey, shard.filename()}}));
    if (std::error_code ignored; !status.ok())
      fs::remove(shard, ignored);
  }
  ABSL_RETURN_IF_ERROR(status);

  // Renaming this file is what makes the new shards count.
  if (rank == 0) {
    status = writeStates(session, whole, getCheckpointPath(folder), metadata);
    if (status.ok())
      removeOtherShards(folder, tag);
  }
  return session.agreeOn(status);
}

//===----------------------------------------------------------------------===//
// Restoring
//===----------------------------------------------------------------------===//

static absl::StatusOr<uint64_t> readNumber(const TensorFile &file,
                                           const char *key) {
  if (auto found = file.getMetadata().find(key);
      found != file.getMetadata().end()) {
    const std::string &text = found->second;
    uint64_t value;
    const char *end = text.data() + text.size();
    auto result = std::from_chars(text.data(), end, value);
    if (result.ec == std::errc() && result.ptr == end)
      return value;
  }
  return absl::DataLossError(
      fmt::format("{}: not a checkpoint, or a damaged one: its manifest has no "
                  "number '{}'",
                  file.getPath(), key));
}

static absl::StatusOr<NamedTensors> readShard(const fs::path &path) {
  ABSL_ASSIGN_OR_RETURN(auto file, TensorFile::open(path));
  // Older shards do not say.
  if (auto saved = file->getMetadata().find(kShardNameKey);
      saved != file->getMetadata().end() && saved->second != path.filename())
    return absl::DataLossError(
        fmt::format("{}: it was saved as {}", path.string(), saved->second));
  return readTensors(path);
}

absl::StatusOr<Checkpoint> headwater::readCheckpoint(const std::string &path) {
  ABSL_ASSIGN_OR_RETURN(auto file, TensorFile::open(path));
  ABSL_ASSIGN_OR_RETURN(uint64_t version, readNumber(*file, kVersionKey));
  if (version > kVersion)
    return absl::FailedPreconditionError(
        fmt::format("{}: this checkpoint has version {}, and this Headwater "
                    "reads up to {}; upgrade it",
                    path, version, kVersion));

  Checkpoint checkpoint;
  ABSL_ASSIGN_OR_RETURN(checkpoint.manifest.shuffle,
                        readNumber(*file, kShuffleKey));
  for (auto [key, field] : kNumbers) {
    ABSL_ASSIGN_OR_RETURN(checkpoint.manifest.*field, readNumber(*file, key));
  }
  for (const std::string &name : file->getNames()) {
    ABSL_ASSIGN_OR_RETURN(checkpoint.states[name], file->read(name));
  }

  const Metadata &metadata = file->getMetadata();
  if (metadata.contains(kRanksKey)) {
    ABSL_ASSIGN_OR_RETURN(checkpoint.manifest.ranks,
                          readNumber(*file, kRanksKey));
  }
  if (metadata.contains(kPositionKey)) {
    ABSL_ASSIGN_OR_RETURN(checkpoint.manifest.position,
                          readNumber(*file, kPositionKey));
  }
  for (const auto &[key, text] : metadata) {
    if (!key.starts_with(kChecksumPrefix))
      continue;
    std::string name = key.substr(kChecksumPrefix.size());
    ABSL_ASSIGN_OR_RETURN(checkpoint.manifest.fixedWeights[name],
                          readNumber(*file, key.c_str()));
  }
  if (!metadata.contains(kShardsKey))
    return checkpoint;
  ABSL_ASSIGN_OR_RETURN(uint64_t tag, readNumber(*file, kShardsKey));
  for (uint64_t rank = 0; rank < checkpoint.manifest.ranks; ++rank) {
    auto shard =
        readShard(fs::path(path).replace_filename(getShardName(tag, rank)));
    if (!shard.ok())
      return absl::DataLossError(fmt::format(
          "{}\nnote: {} needs the shards of all {} ranks beside it",
          shard.status().message(), path, checkpoint.manifest.ranks));
    checkpoint.shards.push_back(*std::move(shard));
  }
  return checkpoint;
}

/// What the session holds of a state that is stored in consecutive pieces, or
/// nothing if they do not make up that state.
static std::optional<Tensor> assemble(const StateInfo &state,
                                      std::span<const Tensor> pieces) {
  int64_t stored = 0;
  for (const Tensor &piece : pieces) {
    // A shard is a vector, and so is a moment that was sharded for one rank.
    bool mayBeFlat = state.kind == format::StateKind::Optimizer &&
                     (state.sharded || piece.getShape().size() == 1);
    if (piece.getDType() != state.dtype ||
        (piece.getShape() != state.shape && !mayBeFlat))
      return std::nullopt;
    stored += piece.getNumElements();
  }
  if (stored != state.total)
    return std::nullopt;
  if (pieces.size() == 1 && pieces[0].getShape() == state.shape)
    return pieces[0];

  Tensor held(state.dtype, state.shape);
  std::span<std::byte> missing = held.getBytes();
  size_t skip = state.shard.start * getByteWidth(state.dtype);
  for (const Tensor &piece : pieces) {
    std::span<std::byte> bytes = piece.getBytes();
    size_t skipped = std::min(skip, bytes.size());
    size_t taken = std::min(bytes.size() - skipped, missing.size());
    std::ranges::copy(bytes.subspan(skipped, taken), missing.begin());
    skip -= skipped;
    missing = missing.subspan(taken);
  }
  return held;
}

absl::Status headwater::restoreStates(Session &session,
                                      const Checkpoint &checkpoint) {
  auto refuse = [](std::string_view problem, std::string_view name) {
    return absl::FailedPreconditionError(
        fmt::format("it {} '{}'; resume with the model, --optimizer, --freeze, "
                    "--parameter, --tie and adapters that it was made with",
                    problem, name));
  };
  std::map<std::string, std::vector<Tensor>> stored;
  for (const auto &[name, tensor] : checkpoint.states)
    stored[name].push_back(tensor);
  for (const NamedTensors &shards : checkpoint.shards)
    for (const auto &[name, tensor] : shards)
      stored[name].push_back(tensor);

  // Older checkpoints lack the scales.
  for (const StateInfo &scale : listScales(session)) {
    auto pieces = stored.extract(scale.name);
    ABSL_ASSIGN_OR_RETURN(Tensor own, session.readState(scale.name));
    if (pieces &&
        !std::ranges::equal(pieces.mapped().front().getBytes(), own.getBytes()))
      return absl::FailedPreconditionError(
          fmt::format("it has another '{}'; resume with the --lora-alpha and "
                      "--lora-rank that it was made with",
                      scale.name));
  }

  NamedTensors states;
  for (const StateInfo &state : listStoredStates(session)) {
    auto pieces = stored.extract(state.name);
    if (!pieces)
      return refuse("lacks", state.name);
    std::optional<Tensor> held = assemble(state, pieces.mapped());
    if (!held)
      return refuse("has another type or shape for", state.name);
    states[state.name] = *std::move(held);
  }
  for (const auto &[name, pieces] : stored)
    if (!namesRunningSum(name))
      return refuse("has an extra tensor", name);
  for (const auto &[name, value] : states)
    ABSL_RETURN_IF_ERROR(session.writeState(name, value));
  return absl::OkStatus();
}

absl::StatusOr<bool> headwater::inheritMoments(Session &session,
                                               const NamedTensors &states) {
  NamedTensors inherited;
  for (const StateInfo &state : listStoredStates(session)) {
    auto stored = states.find(state.name);
    if (stored == states.end()) {
      if (state.name.ends_with(kMeanSuffix) ||
          state.name.ends_with(kVarianceSuffix))
        return false;
      continue;
    }
    std::optional<Tensor> held = assemble(state, {&stored->second, 1});
    if (!held)
      return absl::FailedPreconditionError(
          fmt::format("the checkpoint's moment '{}' has another type or shape "
                      "than its weight",
                      state.name));
    inherited[state.name] = *std::move(held);
  }
  for (const auto &[name, value] : inherited)
    ABSL_RETURN_IF_ERROR(session.writeState(name, value));
  return !inherited.empty();
}
