import pytest

from lorgnette.extraction.printed_values import PrintedText

PAGE = PrintedText(
    "Müller & Söhne GmbH Invoice INV-2024-0042 12 Main Street, Date: 05/03/2024 Springfield "
    "Due 1st April 2024 or 9. März 2025 Total: $1,234.50 Tax 19,00 € Sum 12 345,60 Code 007 "
    "IBAN DE12 3456 7890 Oﬃce 東京都港区 Ref 55/56 Sent 11/2/2023 and 07.08.2022 and June 3, 2021"
)


@pytest.mark.parametrize(
    "value",
    [
        "MÜLLER & SÖHNE GMBH",
        "INV-2024-0042",
        "12 Main Street, Springfield",
        "05/03/2024",
        "2024-03-05",
        "2024-04-01",
        "2025-03-09",
        "$1,234.50",
        "1234.50",
        1234.5,
        19,
        "19.00",
        12345.6,
        "007",
        "DE1234567890",
        "Office",
        "港区",
        "07/08/2022",
        "05.03.2024",
        "June 3, 2021",
        "INV20240042",
        "",
    ],
)
def test_a_value_is_found_in_any_usual_form(value):
    assert PAGE.holds(value)


@pytest.mark.parametrize(
    "value",
    [
        "Miller & Söhne GmbH",
        "INV-2024-0043",
        "INV-2024-042",
        "13 Main Street, Springfield",
        "03/05/2024",
        "2024-03-06",
        "2024-05-01",
        "234.50",
        "1,234.5O",
        "123450",
        1234.6,
        1900,
        "8,00",
        "07",
        "5556",
        "Spring",
        "2025-05-09",
        "9 April 2024",
        "1/12/2023",
        "June 3, 2025",
        "07.08",
    ],
)
def test_a_value_that_differs_is_not_found(value):
    assert not PAGE.holds(value)
