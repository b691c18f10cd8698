import pytest

from intarsia.errors import InvalidRequest
from intarsia.settings import load_settings
from intarsia.v1.jobs_pb2 import GivenEmbedding
from intarsia_runtime.models import load_family
from intarsia_worker.jobs.given_embeddings import refuse_images_with_no_grid
from testbed.tiny_models import tiny_checkpoint


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl"])
def test_an_images_rows_are_refused_where_they_need_a_grid_and_others_are_taken(name):
    family = load_family(load_settings(model=str(tiny_checkpoint(name))))
    token_ids = [7, *family.plan_image(64, 64, 1, 0).token_ids]
    for image in (GivenEmbedding(position=2), GivenEmbedding(position=0, key="a piece's")):
        with pytest.raises(InvalidRequest, match="send the image itself"):
            refuse_images_with_no_grid([image], token_ids, family)
    refuse_images_with_no_grid([GivenEmbedding(position=0)], token_ids, family)
