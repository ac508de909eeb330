import shutil

import pandas as pd
import pytest

from tradesim.errors import InputError, Notice
from tradesim.market.reading import load_bars

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.errors.Notice")


def bars(start, price, **columns):
    prices = dict.fromkeys(["open", "high", "low", "close"], float(price))
    return pd.DataFrame({"timestamp": pd.date_range(start, periods=3), **prices, **columns})


JANUARY, FEBRUARY = bars("2024-01-01", 100), bars("2024-02-01", 101)


def save(folder, files):
    for name, frame in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        frame.to_csv(folder / name, index=False)
    return folder


def counts(read):
    return read.symbol.value_counts().to_dict()


@pytest.mark.parametrize(
    "files",
    [
        {"BTC-1d-2024-01.csv": JANUARY, "BTC-1d-2024-02.csv.zip": bars("2024-02-01", 300)},
        {"year=2024/month=1/part-0.csv": JANUARY, "year=2024/month=2/part-0.csv": bars("2024-02-01", 300)},
        {"train.csv": JANUARY, "test.csv": FEBRUARY},
        {"old.csv": JANUARY, "new.csv": pd.concat([JANUARY, FEBRUARY])},
    ],
)
def test_pieces_of_one_series(tmp_path, files):
    with pytest.warns(Notice, match="pieces of one series"):
        assert counts(load_bars(save(tmp_path, files))) == {"asset": 6}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"BRK.B.csv": JANUARY, "SPY.csv": bars("2024-01-01", 101)}, {"BRK.B": 3, "SPY": 3}),
        ({"OLD.csv": JANUARY, "NEW.csv": bars("2024-02-01", 7)}, {"OLD": 3, "NEW": 3}),
        ({"600519.csv": JANUARY, "000001.csv": bars("2024-01-01", 7)}, {"600519": 3, "000001": 3}),
        ({"2002.csv": JANUARY, "1925.csv": bars("2024-01-01", 7)}, {"2002": 3, "1925": 3}),
        ({"A/daily.csv": JANUARY, "B/daily.csv": bars("2024-01-01", 7)}, {"A": 3, "B": 3}),
        ({"A_202401.csv": JANUARY, "A_202402.csv": FEBRUARY, "B_202401.csv": bars("2024-01-01", 7)}, {"A": 6, "B": 3}),
        ({"a.csv": JANUARY.assign(symbol="X"), "b.csv": FEBRUARY}, {"X": 3, "b": 3}),
    ],
)
def test_a_symbol_for_each_file(tmp_path, files, expected):
    with pytest.warns(Notice, match="named after them"):
        assert counts(load_bars(save(tmp_path, files))) == expected


def test_partitioned_parquet(tmp_path):
    whole = pd.concat([JANUARY.assign(symbol="BTC/USD"), FEBRUARY.assign(symbol="007")], ignore_index=True)
    whole.assign(year=2024).to_parquet(tmp_path / "set", partition_cols=["symbol", "year"])
    (tmp_path / "set/_SUCCESS").touch()
    pd.testing.assert_frame_equal(load_bars(tmp_path / "set"), load_bars(whole))


def test_glob_and_zip_archive(tmp_path):
    folder = save(tmp_path / "all", {"A.csv": JANUARY, "B.csv": bars("2024-01-01", 7), "C.csv": bars("2024-01-01", 9)})
    (folder / "README.txt").write_text("Daily bars.")
    assert counts(load_bars(folder / "[AB].csv")) == {"A": 3, "B": 3}
    assert counts(load_bars(folder / "A*")) == {"asset": 3}
    assert counts(load_bars(shutil.make_archive(tmp_path / "all", "zip", folder))) == {"A": 3, "B": 3, "C": 3}


def test_one_file_settles_day_and_month_for_the_others(tmp_path):
    days = {"a.csv": ["01/02/2024", "02/02/2024"], "b.csv": ["12/02/2024", "13/02/2024"]}
    read = load_bars(save(tmp_path, {name: JANUARY[:2].assign(timestamp=own) for name, own in days.items()}))
    assert read.timestamp.dt.strftime("%m-%d").tolist() == ["02-01", "02-02", "02-12", "02-13"]


def test_a_column_or_the_bars_missing_from_one_file_is_told(tmp_path):
    save(tmp_path, {"a.csv": JANUARY.assign(long=True), "b.csv": FEBRUARY, "c.csv": JANUARY[:0]})
    with pytest.warns(Notice, match="only some files have long"), pytest.warns(Notice, match="no bars: c.csv"):
        assert load_bars(tmp_path).long.fillna(-1).tolist() == [1, 1, 1, -1, -1, -1]


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (FEBRUARY.assign(high=[101, 1, 101]), r"line 3 of b\.csv"),
        (FEBRUARY.drop(columns="close"), r"b\.csv in .*close"),
    ],
)
def test_a_fault_names_its_file(tmp_path, faulty, message):
    with pytest.raises(InputError, match=message):
        load_bars(save(tmp_path, {"a.csv": JANUARY, "b.csv": faulty}))


def test_nothing_there(tmp_path):
    with pytest.raises(InputError, match="holds no files of bars"):
        load_bars(tmp_path)
    with pytest.raises(InputError, match=r"No such file.*Did you mean 'prices\.csv'"):
        load_bars(save(tmp_path, {"prices.csv": JANUARY}) / "price.csv")
