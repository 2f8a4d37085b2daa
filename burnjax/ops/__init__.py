"""Pure functions over `jax.Array`, with Burn's names and hand-written backward rules.

An op whose description gives no shapes is elementwise: it keeps the shape of its input, and several
inputs broadcast as in NumPy. Shapes, dims and modes are static, and all other arguments may be
traced. A negative `dim` counts from the end.
"""

from burnjax._utils.exports import list_exports as _list_exports
from burnjax.ops.backends.registry import register as _register_backends
from burnjax.ops.base.mesh_axes import take_explicit_axes as _take_explicit_axes
from burnjax.ops.nn.activation import (
    celu as celu,
    elu as elu,
    gelu as gelu,
    gelu_approximate as gelu_approximate,
    glu as glu,
    hard_sigmoid as hard_sigmoid,
    hard_swish as hard_swish,
    leaky_relu as leaky_relu,
    log_sigmoid as log_sigmoid,
    log_softmax as log_softmax,
    mish as mish,
    prelu as prelu,
    quiet_softmax as quiet_softmax,
    relu as relu,
    selu as selu,
    sigmoid as sigmoid,
    silu as silu,
    softmax as softmax,
    softplus as softplus,
    tanhshrink as tanhshrink,
    threshold as threshold,
)
from burnjax.ops.nn.attention import attention as attention
from burnjax.ops.nn.conv import (
    conv1d as conv1d,
    conv2d as conv2d,
    conv3d as conv3d,
    conv_transpose1d as conv_transpose1d,
    conv_transpose2d as conv_transpose2d,
    conv_transpose3d as conv_transpose3d,
)
from burnjax.ops.nn.cross_entropy import (
    cross_entropy as cross_entropy,
    cross_entropy_with_logits as cross_entropy_with_logits,
)
from burnjax.ops.nn.deform_conv import deform_conv2d as deform_conv2d
from burnjax.ops.nn.delta_rule import gated_delta_rule as gated_delta_rule
from burnjax.ops.nn.dropout import dropout as dropout
from burnjax.ops.nn.grid_sample import (
    affine_grid_2d as affine_grid_2d,
    grid_sample_2d as grid_sample_2d,
)
from burnjax.ops.nn.interpolate import (
    adaptive_avg_pool1d as adaptive_avg_pool1d,
    adaptive_avg_pool2d as adaptive_avg_pool2d,
    adaptive_avg_pool3d as adaptive_avg_pool3d,
    interpolate as interpolate,
)
from burnjax.ops.nn.linear_cross_entropy import linear_cross_entropy as linear_cross_entropy
from burnjax.ops.nn.linear_kl_div import linear_kl_div as linear_kl_div
from burnjax.ops.nn.normalization import (
    batch_norm as batch_norm,
    group_norm as group_norm,
    layer_norm as layer_norm,
    rms_norm as rms_norm,
)
from burnjax.ops.nn.pooling import (
    avg_pool1d as avg_pool1d,
    avg_pool2d as avg_pool2d,
    avg_pool3d as avg_pool3d,
    max_pool1d as max_pool1d,
    max_pool1d_with_indices as max_pool1d_with_indices,
    max_pool2d as max_pool2d,
    max_pool2d_with_indices as max_pool2d_with_indices,
    max_pool3d as max_pool3d,
)
from burnjax.ops.nn.rnnt import rnnt_loss as rnnt_loss
from burnjax.ops.tensor.arithmetic import (
    add as add,
    add_scalar as add_scalar,
    atan2 as atan2,
    clamp as clamp,
    clamp_max as clamp_max,
    clamp_min as clamp_min,
    div as div,
    div_scalar as div_scalar,
    fmod as fmod,
    fmod_scalar as fmod_scalar,
    max_pair as max_pair,
    min_pair as min_pair,
    mul as mul,
    mul_scalar as mul_scalar,
    neg as neg,
    powf as powf,
    powf_scalar as powf_scalar,
    remainder as remainder,
    remainder_scalar as remainder_scalar,
    sub as sub,
    sub_scalar as sub_scalar,
)
from burnjax.ops.tensor.comparison import (
    all as all,
    all_dim as all_dim,
    any as any,
    any_dim as any_dim,
    bitwise_and as bitwise_and,
    bitwise_left_shift as bitwise_left_shift,
    bitwise_not as bitwise_not,
    bitwise_or as bitwise_or,
    bitwise_right_shift as bitwise_right_shift,
    bitwise_xor as bitwise_xor,
    bool_and as bool_and,
    bool_not as bool_not,
    bool_or as bool_or,
    bool_xor as bool_xor,
    equal as equal,
    equal_elem as equal_elem,
    greater as greater,
    greater_elem as greater_elem,
    greater_equal as greater_equal,
    greater_equal_elem as greater_equal_elem,
    is_nan as is_nan,
    lower as lower,
    lower_elem as lower_elem,
    lower_equal as lower_equal,
    lower_equal_elem as lower_equal_elem,
    not_equal as not_equal,
    not_equal_elem as not_equal_elem,
)
from burnjax.ops.tensor.creation import (
    arange as arange,
    arange_step as arange_step,
    cast as cast,
    detach as detach,
    device as device,
    eye as eye,
    full as full,
    full_like as full_like,
    ones as ones,
    ones_like as ones_like,
    random as random,
    random_like as random_like,
    to_device as to_device,
    zeros as zeros,
    zeros_like as zeros_like,
)
from burnjax.ops.tensor.grouped_matmul import grouped_matmul as grouped_matmul
from burnjax.ops.tensor.indexing import (
    embedding as embedding,
    gather as gather,
    mask_fill as mask_fill,
    mask_where as mask_where,
    one_hot as one_hot,
    select as select,
    tril as tril,
    triu as triu,
)
from burnjax.ops.tensor.linalg import (
    cosine_similarity as cosine_similarity,
    l1_norm as l1_norm,
    l2_norm as l2_norm,
    vector_norm as vector_norm,
    vector_normalize as vector_normalize,
)
from burnjax.ops.tensor.matmul import linear as linear, matmul as matmul
from burnjax.ops.tensor.padding import fold4d as fold4d, pad as pad, unfold4d as unfold4d
from burnjax.ops.tensor.reduction import (
    cumprod as cumprod,
    cumsum as cumsum,
    mean as mean,
    mean_dim as mean_dim,
    prod as prod,
    prod_dim as prod_dim,
    sum as sum,
    sum_dim as sum_dim,
    var as var,
    var_bias as var_bias,
)
from burnjax.ops.tensor.scatter import scatter as scatter, select_assign as select_assign
from burnjax.ops.tensor.shape import (
    cat as cat,
    expand as expand,
    flatten as flatten,
    flip as flip,
    permute as permute,
    repeat_dim as repeat_dim,
    reshape as reshape,
    squeeze_dim as squeeze_dim,
    stack as stack,
    swap_dims as swap_dims,
    transpose as transpose,
    unsqueeze as unsqueeze,
    unsqueeze_dim as unsqueeze_dim,
)
from burnjax.ops.tensor.slicing import (
    chunk as chunk,
    index as index,
    index_assign as index_assign,
    narrow as narrow,
    roll as roll,
    slice as slice,
    slice_assign as slice_assign,
    split as split,
)
from burnjax.ops.tensor.sort import (
    argmax as argmax,
    argmin as argmin,
    argsort as argsort,
    argsort_descending as argsort_descending,
    cummax as cummax,
    cummin as cummin,
    max as max,
    max_dim as max_dim,
    max_dim_with_indices as max_dim_with_indices,
    min as min,
    min_dim as min_dim,
    min_dim_with_indices as min_dim_with_indices,
    sort as sort,
    sort_descending as sort_descending,
    sort_descending_with_indices as sort_descending_with_indices,
    sort_with_indices as sort_with_indices,
    topk as topk,
    topk_with_indices as topk_with_indices,
)
from burnjax.ops.tensor.unary import (
    abs as abs,
    acos as acos,
    acosh as acosh,
    asin as asin,
    asinh as asinh,
    atan as atan,
    atanh as atanh,
    ceil as ceil,
    cos as cos,
    cosh as cosh,
    erf as erf,
    exp as exp,
    floor as floor,
    log as log,
    log1p as log1p,
    recip as recip,
    round as round,
    sign as sign,
    sin as sin,
    sinh as sinh,
    sqrt as sqrt,
    tan as tan,
    tanh as tanh,
)

_list_exports(globals())
_take_explicit_axes(globals(), but=("device", "to_device"))
_register_backends()
