"""Descriptions of models, GPUs, engines and traffic, validated once at the edge."""

from costmodel.specs.attention import Attention, Compressed, Gqa, Indexer, Linear, Mla
from costmodel.specs.base import Spec
from costmodel.specs.dtypes import USUAL_FORMATS, WIRE_BYTES, KvDtype, MathDtype, WeightDtype, WeightFormat
from costmodel.specs.engine import DeepEp, Engine
from costmodel.specs.gpu import GIB, LEAST_MARGIN, Gpu
from costmodel.specs.kernels import Family, Form, Kernels
from costmodel.specs.model import Model
from costmodel.specs.network import LIBRARIES, NIC_LATENCY_US, Library, LibraryName, Network
from costmodel.specs.precision import Formats, Precision
from costmodel.specs.support import Balancing, Reach, Row, Support
from costmodel.specs.workload import DEFAULT_WORKLOAD, Blocks, Trace, Workload
