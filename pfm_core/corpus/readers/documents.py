"""Files that are one document each."""

from typing import IO

from pfm_core.corpus.readers.reader import Options, Records, Span, Text, Unreadable, read_all


def read_text(content: IO[bytes], span: Span, options: Options) -> Records:
    try:
        yield None, Text(read_all(content, span).decode("utf-8-sig").replace("\r\n", "\n"))
    except UnicodeDecodeError as error:
        yield None, Unreadable(f"not UTF-8 at byte {error.start}; save the file as UTF-8")


def read_pdf(content: IO[bytes], span: Span, options: Options) -> Records:
    import pypdfium2

    try:
        with pypdfium2.PdfDocument(read_all(content, span)) as pdf:
            pages = [page.get_textpage().get_text_range() for page in pdf]
    except pypdfium2.PdfiumError as error:
        yield None, Unreadable(f"the PDF does not open ({error})")
        return
    # PDFium marks a hyphen that only breaks a line with U+FFFE.
    text = "\n\n".join(pages).replace("\r\n", "\n").replace("\ufffe", "").strip()
    yield None, Text(text) if text else Unreadable("the PDF has no text layer, as in a scan; run OCR on it first")
