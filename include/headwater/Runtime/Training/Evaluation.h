// The loss over a whole data set.

#ifndef HEADWATER_RUNTIME_TRAINING_EVALUATION_H
#define HEADWATER_RUNTIME_TRAINING_EVALUATION_H

#include "headwater/Runtime/Training/Dataset.h"

namespace headwater {

/// One of the float32 scalars that Entries.h names.
absl::StatusOr<float> getScalar(const NamedTensors &outputs,
                                std::string_view name);

/// Adds up what the evaluate entry gives for several batches, into the loss of
/// all their rows together.
class LossTally {
public:
  absl::Status add(const NamedTensors &outputs);
  /// Every rank must call this.
  absl::Status sumOverRanks(Session &session);
  /// NaN if there is no label. `batch` is any that the entry takes.
  absl::StatusOr<float> getLoss(Session &session, NamedTensors batch) const;

private:
  void addMean(size_t part, double mean, double count);

  /// What the entry "total" takes. If there is none, for each part of the loss
  /// its numerator and then its count.
  std::vector<double> sums;
};

/// Runs the evaluate entry on one epoch. The ranks take the batches in turn.
absl::StatusOr<float> evaluate(Session &session, Dataset &dataset);

} // namespace headwater

#endif // HEADWATER_RUNTIME_TRAINING_EVALUATION_H
