// Cuts a tensor file into batches.

#ifndef HEADWATER_RUNTIME_TRAINING_DATASET_H
#define HEADWATER_RUNTIME_TRAINING_DATASET_H

#include "headwater/Runtime/IO/TensorFile.h"
#include "headwater/Runtime/Session.h"

#include <optional>

namespace headwater {

/// An endless sequence of rows, epoch after epoch. Their order is a function of
/// the seed, so a position in it is all that a checkpoint needs.
class Dataset {
public:
  struct Options {
    /// By default the model's own if it has a fixed one, else 8.
    std::optional<int64_t> batchSize;
    /// Without a seed, rows come in the file's order.
    std::optional<uint64_t> shuffleSeed;
  };

  /// Finds each of the model's inputs in the file. Scalars, and tables whose
  /// fixed first extent is unrelated to the rows, go whole into every batch. So
  /// does any input, if the batch size that is asked for would cut none.
  static absl::StatusOr<Dataset> create(const TensorFile &file,
                                        std::span<const InputInfo> inputs,
                                        const Options &options);

  int64_t getNumRows() const { return numRows; }
  int64_t getBatchSize() const { return batchSize; }
  int64_t getRowsPerEpoch() const { return numRows - getNumDroppedRows(); }

  /// The rows that each epoch leaves out, since the model takes no short batch.
  int64_t getNumDroppedRows() const {
    return hasFixedBatchSize ? numRows % batchSize : 0;
  }

  /// For a model that turns out to take only one size of batch.
  void dropShortBatches() { hasFixedBatchSize = true; }

  struct Batch {
    NamedTensors tensors;
    int64_t numRows;
  };

  /// The rows from `position` on, which an epoch's end may cut short. With a
  /// session, the batch is prefetched for it.
  absl::StatusOr<Batch> getBatch(int64_t position, Session *session = nullptr);

private:
  struct Column {
    InputInfo input;
    StoredTensor stored;
  };

  absl::Status chooseBatchSize(std::optional<int64_t> requested);
  std::vector<int64_t> getRows(int64_t position);

  std::string path;
  std::vector<Column> columns;
  NamedTensors wholeTensors;
  int64_t numRows = 1;
  int64_t batchSize = 1;
  bool hasFixedBatchSize = false;
  std::optional<uint64_t> shuffleSeed;
  /// The order of the rows in `shuffledEpoch`.
  std::vector<int64_t> permutation;
  int64_t shuffledEpoch = -1;
};

} // namespace headwater

#endif // HEADWATER_RUNTIME_TRAINING_DATASET_H
