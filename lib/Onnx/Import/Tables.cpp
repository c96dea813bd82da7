// Knows masks, grids, sinusoids and filter banks by their elements. PyTorch
// calls them buffers, and exports them as it does parameters.

#include "Finish.h"

#include "headwater/Interpreter/Elements.h"

#include "llvm/ADT/SetVector.h"

#include <cmath>
#include <numbers>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

namespace {
/// In increasing order of how much it looks like a parameter's.
enum class Usage : uint8_t { Gates, Bounds, Adds, Projects };
} // namespace

static Usage getUsage(BlockArgument weight) {
  Usage usage = Usage::Gates;
  llvm::SetVector<Value> forms;
  forms.insert(weight);
  for (size_t next = 0; next < forms.size(); ++next) {
    for (Operation *user : forms[next].getUsers()) {
      if (isa<MatMulOp, ConvOp, ConvTransposeOp>(user))
        return Usage::Projects;
      if (isa<ReshapeOp, TransposeOp, BroadcastOp, SliceOp, GatherOp, CastOp>(
              user) ||
          (isa<SubOp>(user) && getSplat(user->getOperand(0))))
        forms.insert(user->getResult(0));
      else if (!isa<MulOp, EqualOp, LessOp, LessOrEqualOp, WhereOp>(user))
        usage = std::max(usage,
                         isa<MaxOp, MinOp>(user) ? Usage::Bounds : Usage::Adds);
    }
  }
  return usage;
}

/// At most `count` elements from `first` on. `tensor` need not be aligned.
static std::vector<double> readRun(const Tensor &tensor, int64_t first,
                                   int64_t count) {
  Tensor run(tensor.getDType(),
             {std::min(count, tensor.getNumElements() - first)});
  llvm::copy(tensor.getBytes().subspan(first * getByteWidth(run.getDType()),
                                       run.getBytes().size()),
             run.getBytes().data());
  return readDoubles(run);
}

/// The value beside zero, if `tensor` holds just those two.
static std::optional<double> getOtherValue(const Tensor &tensor) {
  constexpr int64_t runLength = 1024, maxElements = int64_t{1} << 26;
  if (tensor.getNumElements() > maxElements)
    return std::nullopt;
  std::optional<double> other;
  bool hasZero = false;
  for (int64_t at = 0; at < tensor.getNumElements(); at += runLength) {
    for (double element : readRun(tensor, at, runLength)) {
      if (element == 0)
        hasZero = true;
      else if (std::exchange(other, element).value_or(element) != element)
        return std::nullopt;
    }
  }
  return hasZero ? other : std::nullopt;
}

std::optional<double> onnx_import::getFill(const Tensor &tensor) {
  std::span<const std::byte> bytes = tensor.getBytes();
  size_t width = getByteWidth(tensor.getDType());
  if (bytes.empty() ||
      !llvm::equal(bytes.subspan(width), bytes.first(bytes.size() - width)))
    return std::nullopt;
  return readRun(tensor, 0, 1).front();
}

/// Whether `value` divides a sum of `count` terms.
static bool makesMean(Value value, double count) {
  return llvm::any_of(value.getUsers(), [&](Operation *user) {
    if (isa<ReshapeOp, BroadcastOp, CastOp>(user))
      return makesMean(user->getResult(0), count);
    if (!isa<DivOp>(user))
      return false;
    auto sum = lookThrough<ReshapeOp, BroadcastOp>(user->getOperand(0))
                   .getDefiningOp<ReduceOp>();
    return sum && static_cast<double>(
                      product(select(shapeOf(sum.getInput()), sum.getAxes()))
                          .getConstant()
                          .value_or(0)) == count;
  });
}

/// Whether `value` is only used whole, and where no parameter is: to be written
/// into, chosen, compared or divided.
static bool isBlank(Value value) {
  return llvm::all_of(value.getUses(), [](OpOperand &use) {
    Operation *user = use.getOwner();
    if (isa<ReshapeOp>(user))
      return isBlank(user->getResult(0));
    return isa<ScatterOp, WhereOp, MaxOp, MinOp>(user) ||
           (isa<DivOp>(user) && use.getOperandNumber() == 0);
  });
}

static bool isMask(const Tensor &tensor, Usage usage) {
  // A bias may start as zeros and ones, and a few numbers may be so by chance.
  constexpr int64_t minGateElements = 8;
  constexpr double maxHidingScore = -100;
  std::optional<double> other = getOtherValue(tensor);
  if (other == 1.0)
    return usage == Usage::Gates && tensor.getNumElements() >= minGateElements;
  return other && *other <= maxHidingScore;
}

/// Whether each column begins as sin(row * rate) or cos(row * rate) does, and
/// some rate is too high for that to be chance.
static bool isSinusoidal(const Tensor &tensor) {
  constexpr double tolerance = 0.03;
  const auto &shape = tensor.getShape();
  auto rows = llvm::find_if(shape, [](int64_t length) { return length > 1; });
  if (rows == shape.end() || *rows < 3 || tensor.getNumElements() < *rows * 4)
    return false;
  int64_t columns = tensor.getNumElements() / *rows;
  std::vector<double> x = readRun(tensor, 0, 3 * columns);
  bool turns = false;
  for (int64_t column : llvm::seq(columns)) {
    double start = x[column], once = x[columns + column],
           twice = x[2 * columns + column], squared = once * once;
    double error = start == 1 ? twice - (2 * squared - 1)
                              : twice * twice - 4 * squared * (1 - squared);
    if ((start != 0 && start != 1) || !(std::abs(error) < tolerance))
      return false;
    turns |= squared > 0.25 && squared < 0.75;
  }
  return turns;
}

/// Whether the first rows hold as many sines as cosines of the same angles, in
/// any order, so that their mean square is a half. Positions may then start
/// anywhere and have several axes. A row for padding or a class may be zeros.
static bool pairsSinesWithCosines(const Tensor &tensor) {
  constexpr int64_t minColumns = 8, minRows = 3, maxRows = 8;
  constexpr double tolerance = 2e-3;
  int64_t columns = tensor.getShape().empty() ? 0 : tensor.getShape().back();
  if (columns < minColumns)
    return false;
  int64_t paired = 0;
  bool turns = false;
  for (int64_t row :
       llvm::seq(std::min(tensor.getNumElements() / columns, maxRows))) {
    double total = 0;
    for (double element : readRun(tensor, row * columns, columns)) {
      double squared = element * element;
      if (!(squared <= 1))
        return false;
      total += squared;
      turns |= squared > 0.1 && squared < 0.4;
    }
    if (total == 0)
      continue;
    if (std::abs(total / static_cast<double>(columns) - 0.5) > tolerance)
      return false;
    ++paired;
  }
  return paired >= minRows && turns;
}

/// Whether `tensor` is [rows, columns, 2], apart from axes of 1, and holds one
/// coordinate that follows the row alone and one that follows the column.
static bool isGrid(const Tensor &tensor) {
  constexpr int64_t maxElements = int64_t{1} << 20;
  std::vector<int64_t> shape = tensor.getShape();
  std::erase(shape, 1);
  if (shape.size() != 3 || shape[2] != 2 || llvm::is_contained(shape, 0) ||
      tensor.getNumElements() > maxElements)
    return false;
  std::vector<double> x = readRun(tensor, 0, maxElements);
  int64_t width = 2 * shape[1];
  auto isSplit = [&](int64_t byRow) {
    return x[byRow] != x[width + byRow] && x[1 - byRow] != x[3 - byRow] &&
           llvm::all_of(llvm::seq<int64_t>(std::ssize(x)), [&](int64_t at) {
             return x[at] ==
                    x[at % 2 == byRow ? at - at % width + byRow : at % width];
           });
  };
  return isSplit(0) || isSplit(1);
}

/// The sizes of a matrix, apart from axes of 1, if both are at least `least`.
static std::optional<std::pair<int64_t, int64_t>> asMatrix(const Tensor &tensor,
                                                           int64_t least) {
  std::vector<int64_t> shape = tensor.getShape();
  std::erase(shape, 1);
  if (shape.size() != 2 || std::min(shape[0], shape[1]) < least)
    return std::nullopt;
  return std::pair(shape[0], shape[1]);
}

/// Whether three rows of `width`, from `first` on, are waves under one window
/// with one period more in each. Those satisfy a recurrence.
static bool areNextWaves(const Tensor &tensor, int64_t first, int64_t width) {
  std::vector<double> x = readRun(tensor, first * width, 3 * width);
  double largest = 0, worst = 0, change = 0;
  for (int64_t at : llvm::seq(width, 2 * width)) {
    double angle = 2 * std::numbers::pi * static_cast<double>(at) /
                   static_cast<double>(width);
    double error = x[at - width] + x[at + width] - 2 * std::cos(angle) * x[at];
    largest = std::max(largest, std::abs(x[at]));
    worst = std::max(worst, std::abs(error));
    change = std::max(change, std::abs(x[at] - x[at - width]));
  }
  return worst <= 3e-3 * largest && change >= largest / 2 && change > 0;
}

/// Whether the rows are the waves of a short-time Fourier transform. Sines may
/// follow cosines, and an inverse transform halves the ends of each.
static bool isFourierBasis(const Tensor &tensor) {
  auto matrix = asMatrix(tensor, 8);
  if (!matrix)
    return false;
  auto [rows, width] = *matrix;
  return llvm::all_of(llvm::seq<int64_t>(1, rows - 3), [&](int64_t first) {
    bool isAtSeam = first + 3 >= rows / 2 && first <= rows / 2;
    return (isAtSeam && first > 1) || areNextWaves(tensor, first, width);
  });
}

/// Whether each row, or each column, is one positive bump that begins no
/// earlier than the last. Mel filters widen, and those that interpolate do not.
static bool isFilterBank(const Tensor &tensor) {
  constexpr int64_t maxElements = int64_t{1} << 20, sample = 64;
  auto matrix = asMatrix(tensor, 8);
  if (!matrix || tensor.getNumElements() > maxElements ||
      llvm::count(readRun(tensor, 0, sample), 0) < sample / 2)
    return false;
  auto [rows, columns] = *matrix;
  std::vector<double> x = readRun(tensor, 0, maxElements);
  // There are fewer filters than frequencies.
  auto [filters, bins] = std::minmax(rows, columns);
  bool hasSlopes = false;
  int64_t earliest = 0;
  SmallVector<int64_t> widths;
  for (int64_t filter : llvm::seq(filters)) {
    auto gains = llvm::map_to_vector(llvm::seq(bins), [&](int64_t bin) {
      return x[rows < columns ? filter * bins + bin : bin * filters + filter];
    });
    auto isPassed = [](double gain) { return gain != 0; };
    double *begin = llvm::find_if(gains, isPassed);
    double *end = std::find(begin, gains.end(), 0);
    if (begin == end)
      continue;
    double *peak = std::max_element(begin, end);
    if (std::any_of(end, gains.end(), isPassed) || !(*begin > 0) ||
        !(end[-1] > 0) || !std::is_sorted(begin, peak) ||
        !std::is_sorted(peak, end, std::greater()) ||
        begin - gains.begin() < earliest)
      return false;
    earliest = begin - gains.begin();
    widths.push_back(end - begin);
    hasSlopes |= *begin < *peak && end[-1] < *peak;
  }
  // The first and the last may be cut short.
  return hasSlopes && filters < bins && widths.size() > 3 &&
         widths.end()[-2] >= 2 * widths[1];
}

static bool hasFewDigits(double x, int digits, double tolerance) {
  return llvm::any_of(std::array{x, 1 / x, 1 / (x * x)}, [&](double form) {
    form *= std::pow(10, digits - 1 - std::floor(std::log10(form)));
    return std::abs(form - std::round(form)) < tolerance * form;
  });
}

bool onnx_import::looksLearned(double x) {
  using std::numbers::pi;
  constexpr double tolerance = 2e-7;
  x = std::abs(x);
  auto isShort = [](double form) { return hasFewDigits(form, 4, tolerance); };
  return x > 1e-6 && x < 1e6 && !hasFewDigits(x, 5, tolerance / 3) &&
         llvm::none_of(std::array{x, x * x, x / pi, x * pi, x * x * pi,
                                  x * x / pi, std::exp(x), std::exp(1 / x),
                                  std::exp(2 * x) / pi, std::log(x)},
                       isShort);
}

bool onnx_import::holdsRoundNumber(ModelFile &file,
                                   const onnx::TensorProto &tensor,
                                   MLIRContext *context) {
  ArrayType type = getType(tensor, context);
  if (!type || !type.isFloat() || type.getRank() == 0 ||
      type.getNumElements() != 1)
    return false;
  double x = std::abs(readDoubles(file.read(tensor, context)).front());
  // In half precision, many a number is near one of two digits by chance.
  return x == 0 || hasFewDigits(x, 3, 3e-7) ||
         (type.getElementType().getIntOrFloatBitWidth() == 16 &&
          hasFewDigits(x, 1, 1.5e-3));
}

bool onnx_import::isNumberWithAxes(BlockArgument weight, double number) {
  if (rankOf(weight) > 1 && shapeOf(weight)[0] != 1)
    return !weight.use_empty() && isBlank(weight);
  if (rankOf(weight) < 3 || typeOf(weight).getNumElements() != 1)
    return false;
  Usage usage = getUsage(weight);
  return usage == Usage::Bounds ||
         (usage != Usage::Projects && number != 0 && number != 1 &&
          hasFewDigits(std::abs(number), 3, 3e-7));
}

bool onnx_import::isFixedTable(BlockArgument weight, ViewElements view) {
  std::optional<Tensor> elements =
      weight.use_empty() ? std::nullopt : view(weight);
  if (!elements)
    return false;
  if (std::optional<double> fill = getFill(*elements))
    return !std::isfinite(*fill) || (*fill > 1 && makesMean(weight, *fill));
  // A small network may project relative positions.
  if (pairsSinesWithCosines(*elements) || isGrid(*elements) ||
      isFourierBasis(*elements) || isFilterBank(*elements))
    return true;
  Usage usage = getUsage(weight);
  return usage != Usage::Projects &&
         (isMask(*elements, usage) || isSinusoidal(*elements));
}
