#include "headwater/Runtime/Training/Evaluation.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

using namespace headwater;

absl::StatusOr<float> headwater::getScalar(const NamedTensors &outputs,
                                           std::string_view name) {
  auto found = outputs.find(name);
  if (found == outputs.end() || found->second.getDType() != DType::F32 ||
      found->second.getNumElements() != 1)
    return absl::InvalidArgumentError(
        fmt::format("the program returns no float32 scalar '{}'", name));
  return found->second.getElements<float>()[0];
}

void LossTally::addMean(size_t part, double mean, double count) {
  sums.resize(std::max(sums.size(), 2 * part + 2));
  // The loss of a batch without labels is 0 / 0.
  if (count != 0)
    sums[2 * part] += mean * count;
  sums[2 * part + 1] += count;
}

absl::Status LossTally::add(const NamedTensors &outputs) {
  auto getVector = [&](std::string_view name) {
    auto found = outputs.find(name);
    return found != outputs.end() && found->second.getDType() == DType::F32
               ? found->second.getElements<float>()
               : std::span<float>();
  };
  if (std::span<float> terms = getVector(kLossSums); !terms.empty()) {
    sums.resize(terms.size());
    std::ranges::transform(sums, terms, sums.begin(), std::plus());
    return absl::OkStatus();
  }
  std::span<float> parts = getVector(kLossPartsOutput),
                   counts = getVector(kLossCountsOutput);
  if (!parts.empty() && parts.size() == counts.size()) {
    for (size_t part = 0; part < parts.size(); ++part) {
      addMean(part, parts[part], counts[part]);
      // A batch without a count gives its sum, except in older programs.
      if (counts[part] == 0 && std::isfinite(parts[part]))
        sums[2 * part] += parts[part];
    }
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(double loss, getScalar(outputs, kLossOutput));
  ABSL_ASSIGN_OR_RETURN(double weight, getScalar(outputs, kLossWeightOutput));
  addMean(1, loss, weight);
  return absl::OkStatus();
}

absl::Status LossTally::sumOverRanks(Session &session) {
  // Only the first rank is sure to have had a batch.
  double size = session.getRank().index == 0 ? double(sums.size()) : 0;
  ABSL_RETURN_IF_ERROR(session.sumOverRanks({&size, 1}));
  sums.resize(static_cast<size_t>(size));
  return session.sumOverRanks(sums);
}

absl::StatusOr<float> LossTally::getLoss(Session &session,
                                         NamedTensors batch) const {
  if (session.hasEntry(kTotalEntry)) {
    Tensor totals(DType::F32, {std::ssize(sums)});
    std::ranges::copy(sums, totals.getElements<float>().begin());
    batch[std::string(kLossSums)] = totals;
    ABSL_ASSIGN_OR_RETURN(NamedTensors outputs,
                          session.call(kTotalEntry, batch));
    return getScalar(outputs, kLossOutput);
  }
  double loss = sums.empty() ? NAN : sums.front();
  for (size_t i = 2; i < sums.size(); i += 2)
    loss += sums[i] / sums[i + 1];
  return static_cast<float>(loss);
}

absl::StatusOr<float> headwater::evaluate(Session &session, Dataset &dataset) {
  LossTally tally;
  auto [rank, ranks] = session.getRank();
  int64_t size = dataset.getBatchSize();
  for (int64_t row = rank * size; row < dataset.getRowsPerEpoch();
       row += ranks * size) {
    ABSL_ASSIGN_OR_RETURN(Dataset::Batch batch, dataset.getBatch(row));
    ABSL_ASSIGN_OR_RETURN(NamedTensors outputs,
                          session.call(kEvaluateEntry, batch.tensors));
    ABSL_RETURN_IF_ERROR(tally.add(outputs));
  }
  ABSL_RETURN_IF_ERROR(tally.sumOverRanks(session));
  ABSL_ASSIGN_OR_RETURN(Dataset::Batch first, dataset.getBatch(0));
  return tally.getLoss(session, first.tensors);
}
