// What each pass gains on one batch.

#ifndef HEADWATER_DRIVER_STATISTICS_H
#define HEADWATER_DRIVER_STATISTICS_H

#include "headwater/Dialect/Graph/Model.h"
#include "headwater/Runtime/Tensor.h"

#include "llvm/ADT/StringMap.h"

#include <cmath>

namespace mlir {
class PassInstrumentation;
} // namespace mlir

namespace headwater {

/// The work in a graph, if each of its ops ran alone.
struct Work {
  int64_t ops = 0;
  /// Of products, convolutions and attention.
  double flops = 0;
  double bytes = 0;
};

class Statistics {
public:
  /// The length of a dynamic axis that the batch does not give.
  static constexpr int64_t kAssumedExtent = 128;

  /// `batch` gives the symbols their values, and the counts too if it has the
  /// inputs that they depend on. It must outlive this object. `patience` is
  /// that of `findSizes`.
  explicit Statistics(const NamedTensors &batch, double patience = INFINITY)
      : batch(batch), patience(patience) {}

  /// A pass, with the clean-up that follows it.
  struct Record {
    std::string pass;
    Work before, after;
  };

  std::unique_ptr<mlir::PassInstrumentation> createRecorder();
  /// Completes the last record, with what its pass has left.
  Work endRecord(graph::Model model);
  llvm::ArrayRef<Record> getRecords() const { return records; }

  /// The value of a symbol or count in the last graph that was measured.
  int64_t lookup(llvm::StringRef symbol) const;

  /// A line for each pass that removed something.
  std::string summarize() const;

private:
  class Recorder;
  void bindSymbols(graph::Model model);
  Work measure(graph::Model model);

  const NamedTensors &batch;
  double patience;
  /// Whether a count was too costly to find, so that no share is known.
  bool isGuessing = false;
  llvm::StringMap<int64_t> symbols;
  std::vector<Record> records;
};

/// "1.25 G", for a unit to follow.
std::string formatQuantity(double value);

} // namespace headwater

#endif // HEADWATER_DRIVER_STATISTICS_H
