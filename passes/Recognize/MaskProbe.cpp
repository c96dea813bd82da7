// Guesses what masks are from their values, however they are spelled.

#include "Recognize/Masks.h"
#include "headwater/Interpreter/Elements.h"
#include "headwater/Interpreter/Interpreter.h"

#include "llvm/ADT/SetVector.h"

#include <bit>
#include <cmath>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// Fixed shapes are probed as they are, up to this many elements in a value.
static constexpr int64_t kMaxElements = int64_t{1} << 26;

SmallVector<float> headwater::graph::getAlibiSlopes(int64_t heads) {
  // Heads past a power of two take every other slope of the next power.
  auto power = static_cast<double>(std::bit_floor<uint64_t>(heads));
  SmallVector<float> slopes;
  for (int64_t head : llvm::seq(heads)) {
    auto step = static_cast<double>(head + 1);
    step = step <= power ? step : step - power - 0.5;
    slopes.push_back(static_cast<float>(std::exp2(-8 * step / power)));
  }
  return slopes;
}

namespace {

using Position = std::array<int64_t, 4>;

/// What the rows of made-up inputs hold. The last three are ways to say that a
/// row has two documents.
enum class Row : uint8_t { Filled, Padded, Positions, Numbers, Separated };

struct Probe {
  ArrayRef<Extent> scores;
  /// The value of every symbol but that of the batch.
  int64_t length;
  Row row = Row::Filled;
  /// What a row is filled with, or what separates its documents.
  int64_t value = 1;
  /// Whether the queries may start later than the probe shows.
  bool mayStartLater = false;

  int64_t getElement(int64_t position, int64_t size) const {
    int64_t middle = size / 2;
    switch (row) {
    case Row::Filled:
      return value;
    case Row::Padded:
      return position > middle ? value == 0 : value;
    case Row::Positions:
      return position < middle ? position : position - middle;
    case Row::Numbers:
      return position < middle ? 1 : 2;
    case Row::Separated:
      return position == middle ? value : value + 1;
    }
    llvm_unreachable("unknown kind of row");
  }

  int64_t evaluate(Extent extent) const {
    return extent.evaluate([&](StringRef name) {
      bool isBatch = Extent::symbol(name) == scores[kBatch] &&
                     llvm::count(scores, scores[kBatch]) == 1;
      return isBatch ? 2 : length;
    });
  }

  bool meets(ArrayRef<RequireOp> requirements) const {
    return llvm::all_of(requirements, [&](RequireOp op) {
      return evaluate(op.getLhs()) == evaluate(op.getRhs());
    });
  }

  bool isSquare() const {
    return evaluate(scores[kQuery]) == evaluate(scores[kKey]);
  }

  Position getSize() const {
    Position size;
    llvm::transform(scores, size.begin(),
                    [&](Extent extent) { return evaluate(extent); });
    return size;
  }
};

/// A term and its values in a probe.
struct Sample {
  Value term;
  Tensor values;

  float operator[](Position position) const {
    int64_t offset = 0;
    for (auto [index, extent] : llvm::zip_equal(position, values.getShape()))
      offset = offset * extent + (extent == 1 ? 0 : index);
    return values.getElements<float>()[offset];
  }

  bool isMask(double hidden = kHidden) const {
    return llvm::all_of(values.getElements<float>(), [&](float value) {
      return value == 0 || value <= hidden;
    });
  }
};

/// The distances before and after a query from which on keys are hidden, or 0.
struct Band {
  int64_t before = 0, after = 0;

  bool isCausal() const { return after == 1; }
  bool isWindow() const { return before != 0 || after > 1; }
  bool hides(int64_t query, int64_t key) const {
    return (before != 0 && query - key >= before) ||
           (after != 0 && key - query >= after);
  }
};

} // namespace

static Tensor makeInput(ArrayType type, Probe probe) {
  std::vector<int64_t> shape;
  for (Extent extent : type.getShape())
    shape.push_back(probe.evaluate(extent));
  std::vector<int64_t> elements(probe.evaluate(type.getNumElements()),
                                probe.value);
  if (probe.row != Row::Filled && shape.size() > 1)
    for (int64_t index : llvm::seq(std::ssize(elements)))
      elements[index] = probe.getElement(index % shape.back(), shape.back());
  return makeTensor(getDType(type.getElementType()), shape, elements);
}

/// Nothing if `term` is too much work, or fails on these inputs.
static std::optional<Sample> sample(Value term, Probe probe) {
  Interpreter interpreter;
  auto bindSymbols = [&](Extent extent) {
    extent.walkSymbols([&](Extent symbol) {
      interpreter.bindSymbol(symbol.getAtom()->name, probe.evaluate(symbol));
    });
  };
  SetVector<Value> sources;
  sources.insert(term);
  for (size_t next = 0; next < sources.size(); ++next) {
    auto type = dyn_cast<ArrayType>(sources[next].getType());
    if (!type || probe.evaluate(type.getNumElements()) > kMaxElements)
      return std::nullopt;
    llvm::for_each(type.getShape(), bindSymbols);
    if (Operation *op = sources[next].getDefiningOp()) {
      if (op->hasTrait<Composite>() || op->getNumRegions())
        return std::nullopt;
      walkExtents(op, bindSymbols);
      sources.insert_range(op->getOperands());
      continue;
    }
    auto argument = cast<BlockArgument>(sources[next]);
    if (!isa<func::FuncOp>(argument.getOwner()->getParentOp()))
      return std::nullopt;
    if (getRole(argument) == Role::Input &&
        !interpreter.bind(argument, makeInput(type, probe)).ok())
      return std::nullopt;
  }
  absl::StatusOr<Tensor> values = interpreter.evaluate(term);
  return values.ok() ? std::optional(Sample{term, *values}) : std::nullopt;
}

/// Whether `test` holds for each row of the scores in which `samples` differ.
static bool allRows(ArrayRef<Sample> samples, Position size,
                    function_ref<bool(int64_t, int64_t, int64_t)> test) {
  for (ScoreAxis axis : {kBatch, kHead})
    if (llvm::all_of(samples, [&](const Sample &sample) {
          return sample.values.getShape()[axis] == 1;
        }))
      size[axis] = 1;
  for (int64_t batch : llvm::seq(size[kBatch]))
    for (int64_t head : llvm::seq(size[kHead]))
      for (int64_t query : llvm::seq(size[kQuery]))
        if (!test(batch, head, query))
          return false;
  return true;
}

static bool isVisible(ArrayRef<Sample> masks, Position position) {
  return llvm::all_of(masks,
                      [&](const Sample &mask) { return mask[position] == 0; });
}

/// The band that the first query and the last suggest.
static Band guessBand(ArrayRef<Sample> masks, Position size) {
  auto findFirst = [&](int64_t query, bool shown) {
    int64_t key = 0;
    while (key < size[kKey] && isVisible(masks, {0, 0, query, key}) != shown)
      ++key;
    return key;
  };
  int64_t start = findFirst(size[kQuery] - 1, true), end = findFirst(0, false);
  return {start > 0 && start < size[kQuery] ? size[kQuery] - start : 0,
          end < size[kKey] ? end : 0};
}

/// Whether the masks hide what is outside of `band`, then perhaps some padding
/// if `mayPad`, and nothing else.
static bool fitsMasks(ArrayRef<Sample> masks, Position size, Band band,
                      bool mayPad) {
  if (masks.empty())
    return true;
  return allRows(masks, size, [&](int64_t batch, int64_t head, int64_t query) {
    bool isPadding = false;
    return llvm::all_of(llvm::seq(size[kKey]), [&](int64_t key) {
      int64_t nearest = std::min(key, size[kQuery] - 1);
      isPadding |= mayPad && !isVisible(masks, {batch, 0, nearest, key});
      return isVisible(masks, {batch, head, query, key}) !=
             (isPadding || band.hides(query, key));
    });
  });
}

static bool fitsAlibi(const Sample &term, Position size) {
  SmallVector<float> slopes = getAlibiSlopes(size[kHead]);
  if (size[kKey] < 2 || term.values.getShape()[kHead] != size[kHead])
    return false;
  return allRows(term, size, [&](int64_t batch, int64_t head, int64_t query) {
    // The guard looks at every key.
    int64_t key = std::min(query, size[kKey] - 1);
    double rise =
        term[{batch, head, query, key}] - term[{batch, head, query, 0}];
    auto distance = static_cast<double>(key);
    return std::abs(rise - slopes[head] * distance) <= 1e-5 * (distance + 100);
  });
}

/// Nothing unless each of `terms` is a mask in this probe.
static std::optional<SmallVector<Sample>> sampleMasks(ArrayRef<Value> terms,
                                                      Probe probe) {
  SmallVector<Sample> masks;
  for (Value term : terms) {
    std::optional<Sample> mask = sample(term, probe);
    if (!mask || !mask->isMask())
      return std::nullopt;
    masks.push_back(*mask);
  }
  return masks;
}

/// Whether masks that fit a dense batch treat padding as padding.
static bool fitsPadding(ArrayRef<Value> terms, Probe probe, Band band) {
  probe.row = Row::Padded;
  std::optional<SmallVector<Sample>> masks = sampleMasks(terms, probe);
  return masks && fitsMasks(*masks, probe.getSize(), band, /*mayPad=*/true);
}

static std::optional<Hypothesis> tryProbe(ArrayRef<Value> terms, Probe probe,
                                          Origins &origins) {
  Position size = probe.getSize();
  Hypothesis hypothesis;
  SmallVector<Sample> masks, biases;
  for (Value term : terms) {
    std::optional<Sample> values;
    if (!origins.has(term, Origins::Parameter))
      values = sample(term, probe);
    if (values)
      (values->isMask() ? masks : biases).push_back(*values);
    else
      hypothesis.others.push_back(term);
  }

  Band band = guessBand(masks, size);
  if (!fitsMasks(masks, size, band, /*mayPad=*/false) ||
      (band.isWindow() && !mayHaveWindow(probe.scores)))
    return std::nullopt;
  hypothesis.causal = band.isCausal() && !probe.mayStartLater;
  hypothesis.hasWindow =
      band.isWindow() || (band.isCausal() && probe.mayStartLater);
  hypothesis.hidesWholly = llvm::all_of(
      masks, [](const Sample &mask) { return mask.isMask(-INFINITY); });
  for (const Sample &mask : masks)
    hypothesis.masks.push_back(mask.term);
  auto readsInput = [&](Value term) {
    return origins.has(term, Origins::Input);
  };
  if (llvm::any_of(hypothesis.masks, readsInput) &&
      !fitsPadding(hypothesis.masks, probe, band))
    return std::nullopt;

  // cuDNN has ALiBi only with a plain causal mask.
  for (const Sample &bias : biases) {
    if (hypothesis.causal && !hypothesis.hasWindow && !hypothesis.alibi &&
        fitsAlibi(bias, size))
      hypothesis.alibi = bias.term;
    else
      hypothesis.others.push_back(bias.term);
  }
  return hypothesis;
}

/// Succeeds if the probe's first row falls into two documents, each of which
/// sees only itself.
static std::optional<Hypothesis> tryDocuments(ArrayRef<Value> terms,
                                              Probe probe) {
  std::optional<SmallVector<Sample>> masks = sampleMasks(terms, probe);
  if (!masks)
    return std::nullopt;
  auto sees = [&](int64_t query, int64_t key) {
    return isVisible(*masks, {0, 0, query, key});
  };
  int64_t length = probe.getSize()[kQuery], second = 1;
  while (second < length && sees(second, second - 1))
    ++second;
  if (second < 2 || second == length)
    return std::nullopt;
  bool causal = !sees(0, 1);
  if (!causal && probe.scores[kQuery] != probe.scores[kKey])
    return std::nullopt;
  for (int64_t query : llvm::seq(second, length))
    if (!sees(query, query) || (query > second && !sees(query, query - 1)) ||
        sees(query, second - 1) || sees(second - 1, query))
      return std::nullopt;
  return Hypothesis{
      .masks = llvm::to_vector(terms), .causal = causal, .hasDocuments = true};
}

/// The constants that may separate documents: those of the comparisons whose
/// results are counted up along a row.
static SetVector<int64_t> findSeparators(ArrayRef<Value> terms) {
  SetVector<int64_t> separators;
  // Each value, and whether a running sum reads it.
  SetVector<llvm::PointerIntPair<Value, 1, bool>> sources;
  for (Value term : terms)
    sources.insert({term, false});
  for (size_t next = 0; next < sources.size(); ++next) {
    auto [value, isCounted] = sources[next];
    Operation *op = value.getDefiningOp();
    if (!op || op->hasTrait<Composite>())
      continue;
    for (Value operand : op->getOperands()) {
      sources.insert({operand, isCounted || isa<CumSumOp>(op)});
      if (std::optional<double> constant = getSplat(operand);
          isCounted && isa<EqualOp>(op) && constant &&
          std::abs(*constant) < INT32_MAX)
        separators.insert(static_cast<int64_t>(*constant));
    }
  }
  return separators;
}

/// Whether the masks hide a padded position even from itself. A padded batch is
/// then no row of documents.
static bool hidesPadding(ArrayRef<Value> terms, Probe probe) {
  probe.row = Row::Padded;
  std::optional<SmallVector<Sample>> masks = sampleMasks(terms, probe);
  return !masks ||
         !llvm::all_of(llvm::seq(probe.getSize()[kQuery]), [&](int64_t query) {
           return isVisible(*masks, {0, 0, query, query});
         });
}

/// `filled` is what rows of one value have shown. Positions and numbers of
/// documents then look like a window, or like nothing known.
static std::optional<Hypothesis>
probeDocuments(ArrayRef<Value> terms, Probe probe,
               const std::optional<Hypothesis> &filled, Origins &origins) {
  auto has = [&](Origins::Kind kind) {
    return llvm::any_of(terms,
                        [&](Value term) { return origins.has(term, kind); });
  };
  if (!mayHaveWindow(probe.scores) || !has(Origins::Input) ||
      has(Origins::Parameter) ||
      llvm::any_of(terms, [](Value term) { return shapeOf(term)[kHead] != 1; }))
    return std::nullopt;
  SmallVector<std::pair<Row, int64_t>> rows;
  if (!filled || filled->hasWindow)
    rows = {{Row::Numbers, 1}, {Row::Positions, 1}};
  for (int64_t separator : findSeparators(terms))
    rows.emplace_back(Row::Separated, separator);
  if (rows.empty() || hidesPadding(terms, probe))
    return std::nullopt;
  for (auto [row, value] : rows)
    if (auto found =
            tryDocuments(terms, {probe.scores, probe.length, row, value}))
      return found;
  return std::nullopt;
}

/// A small length that the model accepts. An exporter may have fixed the length
/// on one side only, and a model may work in blocks.
static int64_t chooseLength(ArrayRef<Extent> scores,
                            ArrayRef<RequireOp> requirements) {
  constexpr int64_t usual = 6, block = 64;
  for (int64_t length : {usual, scores[kKey].getConstant().value_or(block),
                         scores[kQuery].getConstant().value_or(block)})
    if (Probe{scores, length}.meets(requirements))
      return length;
  return usual;
}

/// Whether the queries are the last ones of a long sequence, although they are
/// all of the probe's. A causal mask then no longer looks like one.
static bool hidesOffset(ArrayRef<Value> terms, Probe probe,
                        ArrayRef<RequireOp> requirements) {
  Probe longer = {probe.scores, int64_t{1} << 20};
  if (!mayHaveWindow(probe.scores) || !probe.isSquare() || longer.isSquare() ||
      !longer.meets(requirements))
    return false;
  bool hasOffset = false;
  for (Value source : findSources(terms))
    if (Operation *op = source.getDefiningOp())
      walkExtents(op, [&](Extent extent) {
        hasOffset |=
            probe.evaluate(extent) == 0 && longer.evaluate(extent) != 0;
      });
  return hasOffset;
}

Hypothesis headwater::graph::probeTerms(ArrayRef<Value> terms,
                                        ArrayRef<Extent> scores,
                                        ArrayRef<RequireOp> requirements,
                                        Origins &origins) {
  Probe probe = {scores, chooseLength(scores, requirements)};
  Position size = probe.getSize();
  Hypothesis unexplained = {.others = llvm::to_vector(terms)};
  if (llvm::any_of(size, [](int64_t extent) { return extent <= 0; }))
    return unexplained;
  probe.mayStartLater = hidesOffset(terms, probe, requirements);
  std::optional<Hypothesis> ofOnes = tryProbe(terms, probe, origins);
  if (auto documents = probeDocuments(terms, probe, ofOnes, origins))
    return *documents;
  if (ofOnes)
    return *ofOnes;
  // What else shows every key: flags that mark no padding, and lengths.
  for (int64_t fill : {int64_t{0}, size[kKey]}) {
    probe.value = fill;
    if (std::optional<Hypothesis> found = tryProbe(terms, probe, origins))
      return *found;
  }
  return unexplained;
}
