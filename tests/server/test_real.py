"""The server with published weights, and with Docling as its client."""

import pypdfium2
import pytest
from PIL import Image, ImageDraw, ImageFilter

from lorgnette import LLM, SamplingParams
from serving import NAME, Server, ask, data_url


def landscape():
    """A sun over a meadow."""
    image = Image.new("RGB", (512, 384), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.ellipse((340, 40, 440, 140), "gold")
    draw.ellipse((-200, 230, 700, 700), "forestgreen")
    return image.filter(ImageFilter.GaussianBlur(2))


@pytest.mark.slow
def test_a_photo_gets_the_python_apis_answer(smolvlm):
    messages = ask("What colour is the grass?", data_url(landscape(), "JPEG"))
    with Server(smolvlm, "--mm-processor-kwargs.do_image_splitting", "false") as server:
        reply = server.openai.chat.completions.create(
            model=NAME, messages=messages, temperature=0, max_tokens=16
        )
    llm = LLM(smolvlm, mm_processor_kwargs={"do_image_splitting": False})
    (expected,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=16))
    assert reply.choices[0].message.content == expected.outputs[0].text
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert "green" in expected.outputs[0].text.lower()


@pytest.fixture(scope="module")
def granite(docling):
    with Server(docling) as server:
        yield server


@pytest.mark.slow
def test_docling_converts_a_pdf_through_the_server(granite, pytestconfig):
    from docling.backend.pypdfium2_backend import PyPdfiumDocumentBackend
    from docling.datamodel.base_models import InputFormat
    from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
    from docling.datamodel.vlm_engine_options import ApiVlmEngineOptions
    from docling.document_converter import DocumentConverter, PdfFormatOption
    from docling.pipeline.vlm_pipeline import VlmPipeline

    # The preset asks for 8,192 tokens, the whole context, which leaves no room for the page.
    params = {"model": NAME, "max_tokens": 4096}
    engine = ApiVlmEngineOptions(
        url=f"{granite.url}/v1/chat/completions", params=params, timeout=900
    )
    model = VlmConvertOptions.from_preset("granite_docling", engine_options=engine)
    options = VlmPipelineOptions(vlm_options=model, enable_remote_services=True)
    pdf = PdfFormatOption(
        pipeline_cls=VlmPipeline, pipeline_options=options, backend=PyPdfiumDocumentBackend
    )
    converter = DocumentConverter(format_options={InputFormat.PDF: pdf})
    result = converter.convert(pytestconfig.rootpath / "examples/page.pdf")
    markdown = result.document.export_to_markdown()
    assert "# A Short Guide to Lenses" in markdown, granite.log
    assert "|B|250|" in markdown.replace(" ", "")


@pytest.mark.slow
def test_a_stock_client_gets_doctags_intact(granite, pytestconfig):
    document = pypdfium2.PdfDocument(pytestconfig.rootpath / "examples/page.pdf")
    page = document[0].render(scale=2).to_pil()
    messages = ask("Convert this page to docling.", page)
    reply = granite.openai.chat.completions.create(model=NAME, messages=messages, temperature=0)
    text = reply.choices[0].message.content.strip()
    assert text.startswith("<doctag>")
    assert text.endswith("</doctag>")
    assert all(tag in text for tag in ("<loc_", "<otsl>", "<fcel>"))
