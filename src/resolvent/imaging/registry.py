"""The imaging tasks by name and by public function."""

from collections.abc import Callable

from resolvent.imaging.ct.reconstruction import CTSpec, ct
from resolvent.imaging.deblurring import DeblurSpec, deblur
from resolvent.imaging.denoising import DenoiseSpec, denoise
from resolvent.imaging.inpainting import InpaintSpec, inpaint
from resolvent.imaging.mri.reconstruction import MRISpec, mri
from resolvent.imaging.result import Restoration
from resolvent.imaging.spec import TaskSpec
from resolvent.imaging.upscaling import UpscaleSpec, upscale

SPEC_TYPES_BY_FUNCTION: dict[Callable[..., Restoration], type[TaskSpec]] = {
    denoise: DenoiseSpec,
    deblur: DeblurSpec,
    inpaint: InpaintSpec,
    upscale: UpscaleSpec,
    ct: CTSpec,
    mri: MRISpec,
}
SPEC_TYPES_BY_NAME = {spec_type.name: spec_type for spec_type in SPEC_TYPES_BY_FUNCTION.values()}
