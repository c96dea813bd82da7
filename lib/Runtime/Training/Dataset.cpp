// Matches a tensor file to a model's inputs, and draws batches from it.

#include "headwater/Runtime/Training/Dataset.h"

#include "headwater/Runtime/Training/Train.h"

#include "headwater/Runtime/IO/Convert.h"
#include "headwater/Runtime/IO/File.h"

#include <absl/status/status_macros.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <random>

using namespace headwater;

static absl::Status checkShape(const InputInfo &input,
                               std::span<const int64_t> shape) {
  bool fits = shape.size() == input.shape.size();
  for (size_t axis = 1; fits && axis < shape.size(); ++axis)
    fits = input.shape[axis].value_or(shape[axis]) == shape[axis];
  if (fits)
    return absl::OkStatus();

  std::vector<std::string> wanted;
  wanted.reserve(input.shape.size());
  for (std::optional<int64_t> extent : input.shape)
    wanted.push_back(wanted.empty() ? "rows"
                     : extent       ? fmt::to_string(*extent)
                                    : "any");
  return absl::InvalidArgumentError(
      fmt::format("'{}' has shape [{}], but the model takes [{}]", input.name,
                  fmt::join(shape, ", "), fmt::join(wanted, ", ")));
}

absl::StatusOr<Dataset> Dataset::create(const TensorFile &file,
                                        std::span<const InputInfo> inputs,
                                        const Options &options) {
  Dataset dataset;
  dataset.path = file.getPath();
  dataset.shuffleSeed = options.shuffleSeed;

  std::vector<Column> candidates;
  for (const InputInfo &input : inputs) {
    ABSL_ASSIGN_OR_RETURN(StoredTensor stored, file.find(input.name));
    ABSL_RETURN_IF_ERROR(
        addContext(checkShape(input, stored.shape), dataset.path));
    if (input.shape.empty()) {
      ABSL_ASSIGN_OR_RETURN(dataset.wholeTensors[input.name],
                            file.readAs(input.name, input.dtype));
    } else {
      candidates.push_back({input, std::move(stored)});
    }
  }
  if (candidates.empty())
    return dataset;

  // The first input that cannot be a table sets the number of rows.
  auto couldBeTable = [](const Column &column) {
    return column.input.shape[0] == column.stored.shape[0];
  };
  auto leader = std::ranges::find_if_not(candidates, couldBeTable);
  if (leader == candidates.end())
    leader = candidates.begin();
  dataset.numRows = leader->stored.shape[0];

  // If no input is cut, their first axes need not agree.
  int64_t longest = dataset.numRows;
  for (const Column &column : candidates)
    if (!couldBeTable(column))
      longest = std::max(longest, column.stored.shape[0]);
  bool isOneBatch = options.batchSize >= longest;

  for (const Column &column : candidates) {
    const InputInfo &input = column.input;
    if (column.stored.shape[0] == dataset.numRows) {
      dataset.columns.push_back(column);
    } else if (couldBeTable(column) ? input.shape[0] != leader->input.shape[0]
                                    : isOneBatch && !input.shape[0]) {
      ABSL_ASSIGN_OR_RETURN(dataset.wholeTensors[input.name],
                            file.readAs(input.name, input.dtype));
    } else {
      std::string message = fmt::format(
          "{}: '{}' has {} rows, but '{}' has {}; batches are cut along the "
          "first axis of every shape, so they must agree",
          dataset.path, input.name, column.stored.shape[0], leader->input.name,
          dataset.numRows);
      if (!input.shape[0] && !leader->input.shape[0])
        message +=
            fmt::format("\nnote: if the arrays are meant as one batch, "
                        "such as a graph's nodes and edges, --batch-size "
                        "{} takes them whole",
                        longest);
      return absl::InvalidArgumentError(message);
    }
  }
  if (dataset.numRows == 0)
    return absl::InvalidArgumentError(fmt::format(
        "{}: '{}' has no rows to train on", dataset.path, leader->input.name));
  ABSL_RETURN_IF_ERROR(dataset.chooseBatchSize(options.batchSize));
  return dataset;
}

absl::Status Dataset::chooseBatchSize(std::optional<int64_t> requested) {
  auto fixed = std::ranges::find_if(columns, [](const Column &column) {
    return column.input.shape[0].has_value();
  });
  hasFixedBatchSize = fixed != columns.end();
  if (!hasFixedBatchSize) {
    batchSize = std::min(requested.value_or(kDefaultBatchSize), numRows);
    return absl::OkStatus();
  }

  batchSize = *fixed->input.shape[0];
  int64_t offered = std::min(requested.value_or(batchSize), numRows);
  if (offered == batchSize && batchSize > 0)
    return absl::OkStatus();
  return absl::InvalidArgumentError(fmt::format(
      "{}: a batch would have {} rows, but the model fixes the first axis of "
      "'{}' at {}\nnote: export it with a dynamic first axis, or train with "
      "--batch-size {}",
      path, offered, fixed->input.name, batchSize, batchSize));
}

std::vector<int64_t> Dataset::getRows(int64_t position) {
  auto [epoch, first] = std::div(position, getRowsPerEpoch());
  std::vector<int64_t> rows(std::min(batchSize, numRows - first));
  // The order within a batch that holds every row makes no difference.
  if (!shuffleSeed || std::ssize(rows) == numRows) {
    std::iota(rows.begin(), rows.end(), first);
    return rows;
  }

  if (epoch != shuffledEpoch) {
    // Checkpoints depend on this order. The standard fixes the engine's output,
    // but not std::shuffle's.
    std::seed_seq seeds{uint32_t(*shuffleSeed), uint32_t(*shuffleSeed >> 32),
                        uint32_t(epoch)};
    std::mt19937_64 engine(seeds);
    permutation.resize(numRows);
    std::iota(permutation.begin(), permutation.end(), 0);
    for (int64_t last = numRows - 1; last > 0; --last)
      std::swap(permutation[last], permutation[engine() % (last + 1)]);
    shuffledEpoch = epoch;
  }
  std::copy_n(permutation.begin() + first, rows.size(), rows.begin());
  return rows;
}

absl::StatusOr<Dataset::Batch> Dataset::getBatch(int64_t position,
                                                 Session *session) {
  std::vector<int64_t> rows = getRows(position);
  Batch batch{wholeTensors, int64_t(rows.size())};
  for (const auto &[input, stored] : columns) {
    if (session && stored.dtype == input.dtype) {
      std::vector<int64_t> shape = stored.shape;
      shape.front() = batch.numRows;
      batch.tensors[input.name] =
          session->prefetch(input.dtype, shape, [&](const Tensor &tensor) {
            stored.loadRows(rows, tensor);
          });
      continue;
    }
    absl::StatusOr<Tensor> tensor =
        convertTensor(stored.loadRows(rows), input.dtype, input.name);
    ABSL_RETURN_IF_ERROR(addContext(tensor.status(), path));
    batch.tensors.emplace(input.name, *std::move(tensor));
  }
  return batch;
}
