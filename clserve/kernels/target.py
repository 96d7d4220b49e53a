from clserve.graph.target import Precision as Precision
from clserve.graph.target import Target as Target
from clserve.graph.target import check_precision as check_precision
